"""A server with a KV store, from one start to the next."""

import subprocess
import sys

import pytest

from tests.support.children import ROOT
from tests.support.engines import prompt_of
from tests.support.kv_store import objects_in
from tests.support.serving.servers import standalone

pytestmark = pytest.mark.slow


def ask(server):
    body = {"prompt": prompt_of(650), "max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 2}
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def test_ctrl_c_saves_the_cache_and_the_next_start_warms_from_it(tiny_model, tmp_path):
    # With float32, a run is larger than a piece of the worker's channel.
    flags = "--kv-store", "kv", "--kv-cache-dtype", "float32", "--block-size", 32
    with standalone(tiny_model, *flags, cwd=tmp_path) as server:
        cached, expected = ask(server)
        assert (cached, objects_in(tmp_path)) == (0, [])
        assert (server.interrupt(), server.process.returncode) == ([], 0)
        assert "kv_store event=saved tokens=640" in server.log.read_text()
    with standalone(tiny_model, *flags, cwd=tmp_path) as server:
        assert "kv_store event=warmed tokens=640" in server.log.read_text()
        assert ask(server) == (640, expected)


def test_an_engine_with_no_store_needs_neither_obstore_nor_xxhash():
    hide = "import sys; sys.modules.update(obstore=None, xxhash=None)"
    subprocess.run(
        [sys.executable, "-c", f"{hide}; import replica.async_engine"], cwd=ROOT, check=True
    )
