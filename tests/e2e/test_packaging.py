"""The package as users get it, away from the checkout."""

import os
import site
import subprocess
import sys
import venv

import pytest

from tests.support.children import ROOT
from tests.support.serving.servers import free_port, running

pytestmark = pytest.mark.slow


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, arguments)], check=True)


def test_the_wheel_serves_a_request(tiny_model, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    venv.create(tmp_path / "env")
    # It borrows our libraries. Their .pth files are not read, so the checkout stays out of reach.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    python, (wheel,) = tmp_path / "env/bin/python", tmp_path.glob("*.whl")
    pip("--python", python, "install", "--no-deps", "--ignore-installed", wheel)
    where = "import serve_app.app, warmroute_kernels as k; print(k.__file__)"
    assert str(packages) in subprocess.check_output([python, "-c", where], cwd=tmp_path, text=True)

    port = free_port()
    command = [
        tmp_path / "env/bin/warmroute",
        "serve",
        tiny_model,
        "--standalone",
        f"--port={port}",
    ]
    with running(command, port, cwd=tmp_path) as server:
        server.wait_for_replicas(1)
        body = {"prompt": "the cat", "max_tokens": 3, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] > 3


def test_the_pins_resolve_for_macos_on_arm64():
    target = "--python-platform=aarch64-apple-darwin", "--python-version=3.11", "--no-build"
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra=dev"]
    command += ["--constraint=constraints.txt", "--no-annotate", "--no-header", *target]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    pins = subprocess.check_output(command, cwd=ROOT, env=env, text=True).split()
    assert "torch==2.13.0" in pins
    assert not [pin for pin in pins if pin.startswith("triton")]
