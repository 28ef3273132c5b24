"""The manual against the product. test_examples.py runs the examples that need a server."""

import re
import shlex
import sys
from dataclasses import fields

import pytest
import yaml

from benchmarks.__main__ import parse
from replica.settings import Settings
from serve_app import cli
from serve_app.config import parse_settings
from tests.support.children import ROOT
from tests.support.manual import PAGES, blocks


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_setting_has_one_row():
    table = (ROOT / "docs/configuration.md").read_text().partition("## Settings")[2]
    rows = re.findall(r"^\| (`.*?) \|", table.partition("\n## ")[0], re.M)
    assert sorted(re.findall(r"\w+", " ".join(rows))) == sorted(f.name for f in fields(Settings))


def test_the_map_of_the_code_names_what_exists():
    for row in re.findall(r"^\| (`.*?) \|", (ROOT / "CONTRIBUTING.md").read_text(), re.M):
        first, *siblings = re.findall(r"`(.*?)`", row)
        assert all(((ROOT / first).parent / name).exists() for name in siblings)
        assert (ROOT / first).exists()


def test_commands_and_settings_files_parse(monkeypatch):
    served, measured = [], []
    monkeypatch.setattr("serve_app.cli.serve.run", served.append)
    monkeypatch.setattr("serve_app.cli.serve_config.use_quiet_environment", lambda: None)
    monkeypatch.chdir(ROOT)
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for command in re.findall(r"python -m benchmarks (\w[^`\n]*)", text):
            measured.append(parse(shlex.split(command, comments=True)))
        for command in re.findall(r"warmroute (serve [^`\"\n]*)", text):
            monkeypatch.setattr(sys, "argv", ["warmroute", *shlex.split(command, comments=True)])
            cli.main()
        served += (parse_settings(yaml.safe_load(block)["args"]) for block in blocks(page, "yaml"))
    assert len(served) > 4
    assert len(measured) > 15
