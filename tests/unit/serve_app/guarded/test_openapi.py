"""The OpenAPI description, and requests that schemathesis makes up from it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.unit.serve_app.guarded.conftest import KEY


def test_it_describes_the_bodies(server):
    description = server.http.get("/openapi.json").json()
    body = description["paths"]["/v1/responses"]["post"]["requestBody"]["content"]
    name = body["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert description["components"]["schemas"][name]["required"] == ["input"]


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["fuzzing", pytest.param("coverage", marks=pytest.mark.long)])
def test_schemathesis_finds_no_server_error(server, tmp_path, phase):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {KEY}", "--checks=not_a_server_error"]
    command += [
        "--max-examples=15",
        "--seed=1",
        f"--phases={phase}",
        "--request-timeout=60",
    ]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    print(ended.stdout[-1500:])
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-2000:]
    server.wait_until_idle()
