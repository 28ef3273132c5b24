"""A tiny config for each family and variant that runs on our kernels. Every window is short."""

from tests.support.models import save_model

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 5000.0}
_GRANITE = {
    "attention_multiplier": 0.1,
    "logits_scaling": 2.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "head_dim": 12,
}
_GEMMA = {
    "num_hidden_layers": 3,
    "sliding_window": 21,
    "layer_types": [SLIDING, SLIDING, FULL],
    "final_logit_softcapping": 3.0,
}
_GEMMA4 = _GEMMA | {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 20,
}
MROPE = {"mrope_section": [1, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}

DENSE = {
    "llama": {},
    "llama, sharded, tied": {"shard": "20KB", "tie_word_embeddings": True},
    "llama, biases, float16": {"attention_bias": True, "mlp_bias": True, "dtype": "float16"},
    "llama, llama3 rope": {"rope_parameters": _LLAMA3 | SCALED},
    "llama, yarn": {"rope_parameters": {"rope_type": "yarn"} | SCALED},
    "llama, linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    "qwen2": {"dtype": "bfloat16"},
    "qwen2, mixed windows": {
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {"num_key_value_heads": 1},
    "mistral": {"sliding_window": 21},
}
NEWER = {
    "ministral3": {
        "rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.5}
        | SCALED
        | {"factor": 32.0, "original_max_position_embeddings": 32}
    },
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3_moe, a dense layer, shares of all experts": {
        "num_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "mlp_only_layers": [0],
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 30},
    "granite": _GRANITE | {"mlp_bias": True},
    "granitemoe": _GRANITE | {"num_local_experts": 5, "tie_word_embeddings": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": _GEMMA
    | {"query_pre_attn_scalar": 30, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text, like E2B": _GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 301,
    },
    "gemma4_text, like 26B-A4B": _GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "hidden_size": 64,
        "sliding_window": 21,
        "swiglu_limit": 2.0,
        "rope_parameters": {"rope_type": "yarn", "truncate": False} | SCALED,
    },
}
HYBRID = {
    "qwen3_5_text": _DELTA_NET
    | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "yarn"} | SCALED | MROPE},
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET
    | _SHARED_EXPERT
    | {
        "attention_bias": True,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "partial_rotary_factor": 0.5,
    },
}
FAMILIES = DENSE | NEWER | HYBRID


def save_family(folder, name, **changes):
    return save_model(folder, name.partition(",")[0], **FAMILIES[name] | changes)
