"""The manual's examples, as they stand but for the port."""

import json
import re
import subprocess

import pytest

from tests.support.children import ROOT
from tests.support.manual import PAGES, blocks


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_examples_run(server, page, capsys):
    def local(example):
        return example.replace("http://127.0.0.1:8000", server.url)

    exec(local("\n".join(blocks(page, "python"))), {"__name__": "example"})
    assert capsys.readouterr().out
    for command in filter(lambda block: block.startswith("curl"), blocks(page, "sh")):
        assert "error" not in json.loads(subprocess.check_output(local(command), shell=True))


def test_every_route_and_metric_is_listed(server):
    routes, metrics = ((ROOT / f"docs/{name}.md").read_text() for name in ("http-api", "operating"))
    for path in server.http.get("/openapi.json").json()["paths"]:
        assert f"{path.replace('{model}', 'NAME')}`" in routes
    for name in re.findall(r"# TYPE warmroute_(\w+)", server.http.get("/metrics").text):
        assert f"`{name}`" in metrics
