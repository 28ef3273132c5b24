"""The families that run on our kernels, and how a config.json of theirs becomes an Architecture.

A family also has a file in `replica/worker/models`, and a line in the registry there.
"""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

from replica.errors import SetupError, one_line
from replica.model_config.architecture import Architecture, AttentionShape, ExpertsShape
from replica.model_config.hybrid import LINEAR, read_linear_attention
from replica.model_config.quantization.methods import read_quantization
from replica.model_config.rope import (
    MROPE_KEYS,
    check_partial_rope,
    check_rope,
    max_positions,
    read_rope,
    rope_section,
    rope_type,
)
from replica.model_config.unsupported import require

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
# Keys that change what a model computes, with the values that every family implements.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "compression_config": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "clip_qkv": (),
    "use_bidirectional_attention": (False, "vision"),
}


@dataclass(frozen=True)
class Family:
    class_name: str
    # The keys of config.json or of its RoPE section that only this family's file reads.
    options: tuple[str, ...] = ()
    fixed: dict[str, Any] = field(default_factory=dict)  # fields of its Architecture
    by_layer_type: bool = False  # full and sliding layers may differ in RoPE and in their heads
    is_hybrid: bool = False  # layers have Gated DeltaNet or full attention


_GRANITE = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"
_GEMMA = "query_pre_attn_scalar", "final_logit_softcapping"
_GEMMA4 = "final_logit_softcapping", "attention_k_eq_v", "use_double_wide_mlp"
_PER_LAYER_INPUTS = "hidden_size_per_layer_input", "vocab_size_per_layer_input"
_NO_BIAS = {"qkv_bias": False, "output_bias": False, "mlp_bias": False}
_QK_NORM = {"head_norms": True, "mlp_bias": False}
_QWEN3_MOE = "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"
_SHARED_EXPERT = "shared_expert_intermediate_size"


def _hybrid(class_name: str, *options: str) -> Family:
    fixed = _QK_NORM | {"gated_attention": True}
    return Family(class_name, ("partial_rotary_factor", *options), fixed, is_hybrid=True)


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", fixed=_NO_BIAS),
    "qwen2": Family("Qwen2ForCausalLM", fixed=_NO_BIAS | {"qkv_bias": True}),
    "qwen3": Family("Qwen3ForCausalLM", fixed=_QK_NORM),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        ("llama_4_scaling_beta", "original_max_position_embeddings"),
        _NO_BIAS,
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN3_MOE, _QK_NORM),
    "qwen3_next": _hybrid("Qwen3NextForCausalLM", _SHARED_EXPERT, *_QWEN3_MOE),
    "qwen3_5_text": _hybrid("Qwen3_5ForCausalLM"),
    "qwen3_5_moe_text": _hybrid("Qwen3_5MoeForCausalLM", _SHARED_EXPERT),
    "mixtral": Family("MixtralForCausalLM", fixed=_NO_BIAS),
    "granite": Family("GraniteForCausalLM", _GRANITE),
    "granitemoe": Family("GraniteMoeForCausalLM", _GRANITE),
    "gemma2": Family("Gemma2ForCausalLM", (*_GEMMA, "attn_logit_softcapping")),
    "gemma3_text": Family("Gemma3ForCausalLM", _GEMMA, _QK_NORM, by_layer_type=True),
    "gemma4_text": Family(
        "Gemma4ForCausalLM", _GEMMA4 + _PER_LAYER_INPUTS, _QK_NORM, by_layer_type=True
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", _GEMMA4, _QK_NORM, by_layer_type=True
    ),
    "gpt_oss": Family("GptOssForCausalLM", ("swiglu_alpha", "swiglu_limit")),
}
# Multimodal checkpoints whose language model is served, each with its class and its usual family.
MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
# transformers' code is never tried for these. So they can be read without torch.
KERNELS_ONLY = (
    *("llama", "mistral", "qwen2", "qwen3"),
    *("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)


def has_family(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") in (*FAMILIES, *MULTIMODAL)


def reading_needs_torch(raw: dict[str, Any]) -> bool:
    """Whether it takes torch to read this config.json: for scaled RoPE, or for another family."""
    text = raw.get("text_config")
    section = rope_section(text if isinstance(text, dict) else raw)
    return raw.get("model_type") not in KERNELS_ONLY or rope_type(section) != "default"


def read_architecture(raw: dict[str, Any]) -> Architecture:
    """Read config.json through transformers, which knows each family's defaults and older keys."""
    model_type, text = _language_model(raw)
    family = FAMILIES[model_type]
    implemented = family.options + (("per_layer_config", _FULL, _SLIDING) * family.by_layer_type)
    for key, values in _IMPLEMENTED.items():
        if text.get(key) is not None and key not in implemented:
            require(key, text[key], values)
    check_rope(rope_section(text), implemented + MROPE_KEYS * family.is_hybrid)

    from transformers import AutoConfig

    try:
        whole = AutoConfig.for_model(**raw)
    except Exception as error:
        raise SetupError(f"config.json is not valid: {one_line(error)}") from error
    config = whole if text is raw else whole.text_config
    activation_key = "hidden_activation" if model_type.startswith("gemma") else "hidden_act"
    require(activation_key, activation := getattr(config, activation_key), tuple(_ACTIVATIONS))
    windows = layer_windows(config, (_FULL, LINEAR if family.is_hybrid else _SLIDING))
    positions, positions_reason = max_positions(config)
    if "partial_rotary_factor" in family.options:
        check_partial_rope(_option(config, "partial_rotary_factor"), config.head_dim)
    full, local = _attention_shapes(config, windows, family.by_layer_type)
    quantized = raw.get("quantization_config", text.get("quantization_config"))
    architecture = Architecture(
        model_type=model_type,
        is_multimodal=text is not raw,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=getattr(config, "intermediate_size", 0),  # Qwen3.5's mixtures have only experts
        query_heads=config.num_attention_heads,
        kv_heads=full.kv_heads,
        head_size=full.head_size,
        rope=full.rope,
        windows=windows,
        local_attention=None if local == full else local,
        shared_kv_layers=_shared_kv_layers(config, windows),
        linear_attention=read_linear_attention(config) if family.is_hybrid else None,
        max_positions=positions,
        max_positions_reason=positions_reason,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=whole.tie_word_embeddings or config.tie_word_embeddings,
        qkv_bias=_declared(config, "attention_bias", False),
        output_bias=_declared(config, "attention_bias", False),
        mlp_bias=_declared(config, "mlp_bias", False),
        activation=_ACTIVATIONS[activation],
        experts=_experts(config),
        quantization=read_quantization(quantized, model_type),
        options={key: _option(config, key) for key in family.options},
    )
    rows = architecture.options.get("vocab_size_per_layer_input", 0)
    if not architecture.takes_embeddings and rows < config.vocab_size:
        require("vocab_size_per_layer_input", rows, ("vocab_size or more",))
    if not (architecture.mlp_size or architecture.experts):
        raise SetupError("config.json has neither an intermediate_size nor experts")
    if architecture.experts and (size := architecture.options.get(_SHARED_EXPERT, 1)) < 1:
        require(_SHARED_EXPERT, size, ("1 or more",))
    return replace(architecture, **family.fixed)


def _language_model(raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model_type of the language model, and its part of config.json."""
    model_type, text = str(raw["model_type"]), raw
    if model_type in MULTIMODAL:
        class_name, model_type = MULTIMODAL[model_type]
        text = raw.get("text_config", {})
        if not (text and isinstance(text, dict)):
            raise SetupError("config.json is of a multimodal model, but has no text_config")
        model_type = text.get("model_type", model_type)
        require("text_config.model_type", model_type, tuple(FAMILIES))
    else:
        class_name = FAMILIES[model_type].class_name
    for name in raw.get("architectures") or ():
        require("architectures", name, (class_name,))
    return model_type, text


def _declared(config: Any, key: str, default: Any) -> Any:
    """A key's value, unless the model does not declare that key, and so ignores it."""
    declared = inspect.signature(type(config).__init__).parameters.keys() | dir(type(config))
    return getattr(config, key, default) if key in declared else default


def _option(config: Any, key: str) -> Any:
    return config.rope_parameters.get(key, getattr(config, key, None))


def layer_windows(config: Any, kinds: tuple[str, ...] = (_FULL, _SLIDING)) -> tuple[int, ...]:
    """Each layer's sliding window, or 0 if it has none. Its type must be one of `kinds`."""
    window = getattr(config, "sliding_window", None) or 0
    if not _declared(config, "sliding_window", 0) or config.model_type == "moshi":
        require("sliding_window", window, (0,))  # the model's mask ignores it
    layer_types = getattr(config, "layer_types", None) or [_SLIDING] * config.num_hidden_layers
    for kind in layer_types:
        require("layer_types", kind, kinds)
    return tuple(window if kind == _SLIDING else 0 for kind in layer_types)


def _attention_shapes(
    config: Any, windows: tuple[int, ...], by_layer_type: bool
) -> tuple[AttentionShape, AttentionShape]:
    """Of the layers with full attention, and of those with a window."""
    overrides = (config.to_dict().get("per_layer_config") or {}) if by_layer_type else {}
    for key in sorted({key for changes in overrides.values() for key in changes}):
        if key not in ("head_dim", "num_key_value_heads"):
            require(f"per_layer_config.{key}", {}, ())
    shapes: dict[bool, AttentionShape] = {}
    for index, window in enumerate(windows):
        layer = config.per_layer_config[index] if overrides else config
        heads, kv_heads = layer.num_attention_heads, layer.num_key_value_heads
        size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        if size % 2 or heads % kv_heads:
            raise SetupError("head_dim must be even, and num_key_value_heads must divide the heads")
        if not (shape := shapes.get(bool(window))):
            rope = read_rope(layer, _SLIDING if window else _FULL)
            shapes[bool(window)] = AttentionShape(kv_heads, size, rope)
        elif (shape.kv_heads, shape.head_size) != (kv_heads, size):
            raise SetupError("per_layer_config gives layers of one type different heads")
    if not shapes:
        raise SetupError("config.json has no layers")
    return shapes.get(False) or shapes[True], shapes.get(True) or shapes[False]


def _shared_kv_layers(config: Any, windows: tuple[int, ...]) -> int:
    count: int = _declared(config, "num_kv_shared_layers", 0)
    if count and {*windows[:-count]} != {*windows}:
        raise SetupError(
            f"num_kv_shared_layers is {count}, which leaves some no layer to read from"
        )
    return count


def _experts(config: Any) -> ExpertsShape | None:
    def first_of(*keys: str) -> int:
        return next(filter(None, (_declared(config, key, 0) for key in keys)), 0)

    count = first_of("num_local_experts", "num_experts")
    if not (count and _declared(config, "enable_moe_block", True)):
        return None
    top_k = first_of("num_experts_per_tok", "top_k_experts")
    if not 0 < top_k <= count:
        raise SetupError(f"config.json has each token choose {top_k} of {count} experts")
    return ExpertsShape(count, top_k, first_of("moe_intermediate_size", "intermediate_size"))
