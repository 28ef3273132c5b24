"""Published models' config.json, less the keys that change no shape or kernel.

Of a multimodal checkpoint it is the `text_config`. An absent key has transformers' default.
"""

from typing import Any, TypeAlias

Config: TypeAlias = dict[str, Any]

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _decoder(
    model_type: str, layers: int, hidden: int, mlp: int, heads: tuple[int, int, int], vocab: int
) -> Config:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
    }


def _windows(window: int, layers: int, full_every: int) -> Config:
    kinds = [_SLIDING if (layer + 1) % full_every else _FULL for layer in range(layers)]
    return {"sliding_window": window, "layer_types": kinds}


def _delta_net(layers: int) -> Config:
    """Qwen3.5's layers, of which every fourth has attention."""
    return {
        "layer_types": [_LINEAR if (layer + 1) % 4 else _FULL for layer in range(layers)],
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262144,
    }


def _compressed(stored_as: str, weights: Config, inputs: Config | None = None) -> Config:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "config_groups": {"group_0": group},
    }


_PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
_PER_CHANNEL = {"num_bits": 8, "strategy": "channel"}
# Each is a `quantization_config`.
FORMATS: dict[str, Config] = {
    "AWQ": {"quant_method": "awq", "group_size": 128},
    "GPTQ with activation order": {"quant_method": "gptq", "bits": 4, "desc_act": True},
    "GPTQ of 8 bits": {"quant_method": "gptq", "bits": 8},
    "W4A16": _compressed("pack-quantized", {"num_bits": 4, "group_size": 128}),
    "W8A8": _compressed("int-quantized", _PER_CHANNEL, _PER_TOKEN),
    "FP8 by channel": _compressed(
        "float-quantized", _PER_CHANNEL | {"type": "float"}, _PER_TOKEN | {"type": "float"}
    ),
    "FP8 by block": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["mlp.gate"],
    },
}

LLAMA_3_8B = _decoder("llama", 32, 4096, 14336, (32, 8, 128), 128256) | {
    "rope_theta": 500000.0,
    "max_position_embeddings": 32768,
}
_QWEN3_30B = _decoder("qwen3_moe", 48, 2048, 6144, (32, 4, 128), 151936) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}
_GEMMA4 = {"global_head_dim": 512, "final_logit_softcapping": 30.0}
_LARGE_GEMMA4 = _GEMMA4 | {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
}
MODELS: dict[str, Config] = {
    "Qwen3-30B-A3B": _QWEN3_30B,
    "Qwen3-30B-A3B-FP8": _QWEN3_30B | {"quantization_config": FORMATS["FP8 by block"]},
    "Mixtral-8x7B": _decoder("mixtral", 32, 4096, 14336, (32, 8, 128), 32000)
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 32768},
    "Granite-3.1-1B-A400M": _decoder("granitemoe", 24, 1024, 512, (16, 8, 64), 49155)
    | _GRANITE
    | {"attention_multiplier": 0.015625, "logits_scaling": 6.0}
    | {"num_local_experts": 32, "num_experts_per_tok": 8},
    "Granite-3.1-8B": _decoder("granite", 40, 4096, 12800, (32, 8, 128), 49155)
    | _GRANITE
    | {"attention_multiplier": 0.0078125, "logits_scaling": 16.0},
    "Gemma-2-9B": _decoder("gemma2", 42, 3584, 14336, (16, 8, 256), 256000)
    | _windows(4096, 42, full_every=2)
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "Gemma-3-27B": _decoder("gemma3_text", 62, 5376, 21504, (32, 16, 128), 262208)
    | _windows(1024, 62, full_every=6)
    | {"query_pre_attn_scalar": 168, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "Gemma-4-E2B": _decoder("gemma4_text", 35, 1536, 6144, (8, 1, 256), 262144)
    | _windows(512, 35, full_every=5)
    | _GEMMA4
    | {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "Gemma-4-26B-A4B": _decoder("gemma4_text", 30, 2816, 2112, (16, 8, 256), 262144)
    | _windows(1024, 30, full_every=6)
    | _LARGE_GEMMA4
    | {"num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "Gemma-4-31B": _decoder("gemma4_text", 60, 5376, 21504, (32, 16, 256), 262144)
    | _windows(1024, 60, full_every=6)
    | _LARGE_GEMMA4
    | {"num_global_key_value_heads": 4},
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 2880, (64, 8, 64), 201088)
    | _windows(128, 24, full_every=2)
    | {"num_local_experts": 32, "num_experts_per_tok": 4}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "Ministral-3-8B": _decoder("ministral3", 34, 4096, 14336, (32, 8, 128), 131072),
    "Qwen3.5-9B": _decoder("qwen3_5_text", 32, 4096, 12288, (16, 4, 256), 248320) | _delta_net(32),
    "Qwen3.5-35B-A3B": _decoder("qwen3_5_moe_text", 40, 2048, 512, (16, 2, 256), 248320)
    | _delta_net(40)
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}


def with_layers(config: Config, count: int) -> Config:
    """The model with only its first layers. It must not share KV between layers."""
    kinds = {"layer_types": config["layer_types"][:count]} if "layer_types" in config else {}
    return config | kinds | {"num_hidden_layers": count}


def with_one_layer_of_each_kind(config: Config) -> Config:
    """The smallest model that launches all of this one's kernels."""
    if "layer_types" not in config:
        return with_layers(config, 1)
    shared = {"num_kv_shared_layers": 2} if config.get("num_kv_shared_layers") else {}
    kinds = [config["layer_types"][0], _FULL] * (2 if shared else 1)
    return config | shared | {"layer_types": kinds, "num_hidden_layers": len(kinds)}
