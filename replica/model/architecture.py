"""One dense decoder covers Llama, Mistral, Qwen2 and Qwen3. This reads its shape from a config."""

from dataclasses import dataclass
from typing import Any

from replica.errors import SetupError

_FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Keys that change what a model computes, with the values that we implement.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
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
}
_ROPE_TYPES = "default", "linear", "llama3", "yarn"


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # for each layer; 0 is full attention
    norm_eps: float
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    max_positions: int
    rope_frequencies: tuple[float, ...]
    rope_scale: float

    @property
    def attention_crossover(self) -> float:
        """The context length at which a token's attention takes as much arithmetic as the rest."""
        queries, keys = self.query_heads * self.head_size, self.kv_heads * self.head_size
        return self.hidden_size * (2 * queries + 2 * keys + 3 * self.mlp_size) / (2 * queries)

    def check_ranks(self, ranks: int) -> None:
        """Each rank takes whole heads. KV heads are repeated where there are fewer than ranks."""
        queries, keys = self.query_heads, self.kv_heads
        sizes = [n for n in range(1, queries + 1) if not (queries % n or (keys % n and n % keys))]
        if ranks not in sizes:
            raise SetupError(
                f"tensor_parallel_size is {ranks}, which does not divide the model's {queries} "
                f"attention heads and {keys} KV heads: use one of {', '.join(map(str, sizes))}"
            )


def read_architecture(raw: dict[str, Any]) -> Architecture:
    """Read config.json through transformers, which knows each family's defaults and older keys."""
    family = raw.get("model_type")
    _require("model_type", family, tuple(_FAMILIES))
    for name in raw.get("architectures") or ():
        _require("architectures", name, (_FAMILIES[str(family)],))
    for key, values in _IMPLEMENTED.items():
        if raw.get(key) is not None:
            _require(key, raw[key], values)
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    _require("rope_type", rope.get("rope_type", rope.get("type", "default")), _ROPE_TYPES)
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    for key, value in rope.items():
        if isinstance(value, dict) or key.startswith("mrope") or key == "llama_4_scaling_beta":
            _require(f"rope_parameters.{key}", value, ())

    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:
        raise SetupError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    if head_size % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("head_dim must be even, and num_key_value_heads must divide the heads")
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    frequencies, scale = _rope(config, head_size)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        max_positions=_max_positions(config),
        rope_frequencies=frequencies,
        rope_scale=scale,
    )


def _require(key: str, value: Any, implemented: tuple[Any, ...]) -> None:
    if value not in implemented:
        shown = "" if isinstance(value, dict) else f" = {value!r}"
        others = f" (supported: {', '.join(map(str, implemented))})" if implemented else ""
        raise SetupError(f"config.json has {key}{shown}, which is not supported{others}")


def _windows(config: Any) -> tuple[int, ...]:
    window = getattr(config, "sliding_window", None) or 0
    if config.model_type == "llama":
        _require("sliding_window", window, (0,))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        _require("layer_types", kind, ("full_attention", "sliding_attention"))
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _rope(config: Any, head_size: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), float(scale)


def _max_positions(config: Any) -> int:
    rope, stated = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        # Qwen's way to a longer context is to add this section and leave the stated length alone.
        return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return stated
