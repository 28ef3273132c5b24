"""Finding a model's files, and refusing unsupported features by name."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zlib import crc32

import pytest
import torch
from safetensors.torch import load_file, save_file

from replica import LLM
from replica.errors import SetupError
from tests.support.engines import spec_of
from tests.support.models import edit_json, save_model, save_tokenizer


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt9"}, "model_type = 'gpt9'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "spiral", "factor": 2.0}}, "spiral"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1.0}}}, "rope_parameters.full"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
    ],
)
def test_an_unsupported_config_feature_is_refused_by_name(folder, change, named):
    edit_json(folder / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        LLM(folder)


def test_an_unsupported_generation_feature_is_refused_by_name(folder):
    edit_json(folder / "generation_config.json", no_repeat_ngram_size=3)
    with pytest.raises(SetupError, match="no_repeat_ngram_size"):
        spec_of(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_model_len": 2000}, "2000.*1024"),
        ({"kv_cache_tokens": 10**13}, "kv_cache_tokens.*GiB"),
        ({"block_size": 10}, "block_size"),
        ({"dtype": "int8"}, "dtype"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(tiny_model, settings, named):
    with pytest.raises(SetupError, match=named):
        LLM(tiny_model, **settings)


def test_dummy_weights_need_only_a_config_and_are_the_same_everywhere(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(SetupError, match="safetensors"):
        LLM(tmp_path)
    first, second = (
        LLM(tmp_path, load_format="dummy").generate([5, 6], max_tokens=8, seed=1, ignore_eos=True)
        for _ in range(2)
    )
    assert first == second
    assert len(set(first[0].choices[0].token_ids)) > 1


def test_whatever_changes_a_cached_page_changes_the_fingerprint(folder):
    changes = {}, {"block_size": 32}, {"dtype": "float32"}, {"kv_cache_dtype": "float32"}
    fingerprints = [spec_of(folder, **change).fingerprint for change in changes]
    assert spec_of(folder, max_num_seqs=3).fingerprint == fingerprints[0]
    save_tokenizer(folder, template="other")
    fingerprints.append(spec_of(folder).fingerprint)
    weights = load_file(folder / "model.safetensors")
    save_file({k: torch.zeros_like(v) for k, v in weights.items()}, folder / "model.safetensors")
    fingerprints.append(spec_of(folder).fingerprint)
    assert len(set(fingerprints)) == len(fingerprints)


class Mirror(BaseHTTPRequestHandler):
    """Serves one model by file name. It cannot list, and its 404s carry no error code."""

    def do_HEAD(self):
        parts = self.path.split("/")
        path = self.server.folder / parts[-1]
        found = parts[1:4] == ["org", "tiny", "resolve"] and path.is_file()
        content = path.read_bytes() if found else b""
        self.send_response(200 if found else 401 if parts[2] == "gated" else 404)
        if found:
            self.send_header("ETag", f'"{crc32(content)}"')
            self.send_header("X-Repo-Commit", "c0" * 20)
        elif parts[2] == "gated":
            self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


FETCH = """
import json
from replica.errors import SetupError
from replica.model_config.files import ModelFiles

def fetch(name):
    try:
        files = ModelFiles(name)
        return [files.revision] + [path.name for path in files.weights() + files.tokenizer()]
    except SetupError as error:
        return str(error)

print(json.dumps([fetch(name) for name in ("org/tiny", "org/gated", "org/absent", "./a/b/c")]))
"""


def test_a_sharded_model_comes_from_a_mirror_and_then_starts_with_it_down(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.folder = save_tokenizer(save_model(tmp_path / "model", shard="100KB"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
    }

    def fetch():
        return json.loads(subprocess.check_output([sys.executable, "-c", FETCH], env=env))

    try:
        files, gated, absent, path = fetch()
    finally:
        server.shutdown()
        server.server_close()
    shards = sorted(shard.name for shard in server.folder.glob("*.safetensors"))
    assert len(shards) > 1
    assert files[: len(shards) + 2] == ["c0" * 20, *shards, "tokenizer.json"]
    assert "is gated" in gated
    assert "was not found" in absent
    assert "neither a folder nor a hub name" in path

    cached, _, absent, _ = fetch()
    assert cached == files
    assert "cannot be reached" in absent
