"""Hybrid models' configs, with the keys and values that Qwen publishes, and no weights."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from replica.errors import SetupError
from replica.model_config.architecture import ExpertsShape, LinearAttentionShape
from replica.model_config.families import read_architecture, reading_needs_torch
from replica.model_config.fingerprint import implementation_of
from tests.support.engines import spec_of
from tests.support.families import FULL, LINEAR, SLIDING

_COMMON = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "num_attention_heads": 16,
    "max_position_embeddings": 262144,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "mlp_only_layers": [],
}
ROPE = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
TEXT = _COMMON | {
    "model_type": "qwen3_5_text",
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 8,
    "num_key_value_heads": 4,
    "rope_parameters": ROPE,
}
NEXT = _COMMON | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "partial_rotary_factor": 0.25,
    "rope_scaling": None,
    "rope_theta": 10**7,
    "use_sliding_window": False,
}


def multimodal(**changes):
    outer = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    return outer | {"text_config": TEXT | changes, "vision_config": {"model_type": "qwen3_5"}}


@pytest.fixture
def resolve(tmp_path):
    def resolve(config, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return spec_of(tmp_path, **settings)

    return resolve


@pytest.mark.parametrize(("config", "layers"), [(multimodal(), 32), (NEXT, 48)])
def test_a_published_config(resolve, config, layers):
    spec = resolve(config)
    linear, rope = tuple(n for n in range(layers) if n % 4 != 3), spec.architecture.rope
    assert spec.architecture.linear_attention == LinearAttentionShape(linear, 16, 32, 128, 128, 4)
    assert spec.kv_groups == (tuple(range(3, layers, 4)),)
    assert (rope.theta, rope.fraction, spec.dtype) == (1e7, 0.25, "bfloat16")


def test_yarn_as_qwen_adds_it(resolve):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
    for config in multimodal(rope_parameters=ROPE | yarn), NEXT | {"rope_scaling": yarn}:
        spec = resolve(config)
        assert (spec.max_length, len(spec.architecture.rope.frequencies)) == (2**20, 32)
        assert reading_needs_torch(config)


def test_a_tokens_cost_counts_the_weights_that_transformers_has():
    """But for the recurrent layers' products, which have no weights, and a small router."""
    config = NEXT | {"num_hidden_layers": 4, "num_experts": 10}  # so a token uses them all
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    weights = sum(p.numel() for name, p in model.layers.named_parameters() if "proj" in name)
    architecture = read_architecture(config)
    assert architecture.experts == ExpertsShape(10, 10, 512)
    expected = (weights + 3 * 3 * 32 * 128 * 128) / (2 * 16 * 256)
    assert architecture.attention_crossover == pytest.approx(expected)


def test_the_fingerprint_covers_what_transformers_may_supply_as_defaults():
    model = read_architecture(NEXT)
    others = [replace(model, linear_attention=replace(model.linear_attention, conv_width=3))]
    for change in {"partial_rotary_factor": 0.5}, {"shared_expert_intermediate_size": 64}:
        others.append(read_architecture(NEXT | change))
    assert len({repr(implementation_of(x, ((3,),))) for x in (model, *others)}) == 4


GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}


@pytest.mark.parametrize(
    ("config", "ranks", "said"),
    [
        (multimodal(attn_output_gate=False), 1, "attn_output_gate = False"),
        (multimodal(output_gate_type="sigmoid"), 1, "output_gate_type = 'sigmoid'"),
        (multimodal(hidden_act="gelu_pytorch_tanh"), 1, "hidden_act"),
        (multimodal(layer_types=[LINEAR] * 32), 1, "no full_attention layer"),
        (multimodal(layer_types=[SLIDING, FULL] * 16), 1, "layer_types = 'sliding_attention'"),
        (multimodal(linear_num_value_heads=24), 1, "must divide linear_num_value_heads"),
        (multimodal(linear_conv_kernel_dim=1), 1, "linear_conv_kernel_dim = 1"),
        (multimodal(linear_num_key_heads=2), 4, "2 of linear_num_key_heads: use one of 1, 2$"),
        (NEXT | {"partial_rotary_factor": 3 / 256}, 1, "partial_rotary_factor"),
        (NEXT | {"shared_expert_intermediate_size": 0}, 1, "shared_expert_intermediate_size = 0"),
        (NEXT | {"full_attention_interval": 1, "hidden_act": "relu"}, 1, "hidden_act"),
        (NEXT | GPTQ | {"shared_expert_intermediate_size": 80}, 1, "shared expert's width is 80"),
        (NEXT | GPTQ | {"linear_value_head_dim": 20}, 8, "a rank's attention is 80 wide"),
        ({"model_type": "qwen3_5_moe_text", "num_experts": 0}, 1, "nor experts"),
        ({"model_type": "qwen3", "rope_parameters": {"mrope_section": [1]}}, 1, "mrope_section"),
        ({"model_type": "gemma2", "layer_types": [LINEAR, FULL] * 13}, 1, "linear_attention"),
    ],
)
def test_a_variant_is_refused_by_name(resolve, config, ranks, said):
    with pytest.raises(SetupError, match=said):
        resolve(config, tensor_parallel_size=ranks)


def test_a_checkpoints_own_code_is_never_tried(resolve):
    config = NEXT | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    assert resolve(config, trust_remote_code=True).architecture.linear_attention
