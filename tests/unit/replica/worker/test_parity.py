"""Logits match transformers' in float32, through chunked prefill and decode."""

import pytest
import torch
from torch.testing import assert_close

from replica.model_config.files import ModelFiles
from replica.worker.layers.tensor_parallel import Shard
from tests.support.engines import logits_through_engine, prompt_of, spec_of
from tests.support.models import REAL_MODEL, edit_json, reference_logits, save_model
from warmroute_kernels.reference import ReferenceKernels

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 5000.0}
FAMILIES = {
    "llama": {},
    "llama, sharded, tied": {"shard": "20KB", "tie_word_embeddings": True},
    "llama, biases, float16": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16},
    "llama, llama3 rope": {"rope_parameters": LLAMA3 | SCALED},
    "llama, yarn": {"rope_parameters": {"rope_type": "yarn"} | SCALED},
    "llama, linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "mistral": {"sliding_window": 21},
    "qwen2": {"dtype": torch.bfloat16},
    "qwen2, mixed windows": {
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {"num_key_value_heads": 1},
}


def check(folder, kernels_for, prompt, **settings):
    exact = {"cpu_compute_dtype": "float32", "kv_cache_dtype": "float32"}
    spec = spec_of(folder, kv_cache_tokens=1024, **exact, **settings)
    tokens, logits = logits_through_engine(spec, kernels_for(spec), prompt, 6)
    assert_close(logits, reference_logits(folder, tokens), atol=1e-3, rtol=0)


def default(spec):
    return None


def reference(spec):
    return ReferenceKernels(Shard().heads(spec.architecture), torch.float32, torch.float32)


@pytest.mark.parametrize("kernels_for", [default, reference])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(tmp_path, name, kernels_for):
    folder = save_model(tmp_path, name.partition(",")[0], **FAMILIES[name])
    check(folder, kernels_for, prompt_of(140), max_num_batched_tokens=50)


def test_a_config_in_the_older_form_with_larger_blocks(tmp_path):
    older = {
        "rope_parameters": None,
        "rope_theta": 700.0,
        "rope_scaling": {"type": "yarn"} | SCALED,
    }
    del older["rope_scaling"]["rope_theta"]
    edit_json(save_model(tmp_path, "qwen2") / "config.json", **older)
    check(tmp_path, default, prompt_of(140), block_size=48)


def test_the_real_model():
    files = ModelFiles(REAL_MODEL)
    files.weights()
    check(files.folder, default, prompt_of(300))
