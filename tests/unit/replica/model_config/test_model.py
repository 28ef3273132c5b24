"""Refusing a model's unsupported features by name."""

import json
import shutil
import subprocess
import sys

import pytest

from replica import LLM
from replica.errors import SetupError
from replica.model_config.families import (
    KERNELS_ONLY,
    MULTIMODAL,
    read_architecture,
    reading_needs_torch,
)
from tests.support.engines import spec_of
from tests.support.models import edit_json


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


def test_a_config_reads_the_same_without_torch_unless_it_is_said_to_need_it():
    older = {"torch_dtype": "bfloat16", "rope_theta": 1e6, "rope_scaling": None}
    families = [family for family in KERNELS_ONLY if family not in MULTIMODAL]
    configs = [{"model_type": family} | keys for family in families for keys in ({}, older)]
    configs += [{"model_type": f, "text_config": older} for f in KERNELS_ONLY if f in MULTIMODAL]
    assert not any(map(reading_needs_torch, configs))
    assert reading_needs_torch({"model_type": "llama", "rope_scaling": {"type": "linear"}})
    assert reading_needs_torch({"model_type": "granitemoe"})
    program = (
        "import json, sys; sys.modules['torch'] = None\n"
        "from replica.model_config.families import read_architecture\n"
        "print([*map(read_architecture, json.load(sys.stdin))], end='')"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program], input=json.dumps(configs), text=True
    )
    assert printed == str([*map(read_architecture, configs)])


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
