"""Reads a model's shape from config.json. One decoder covers Llama, Mistral, Qwen2 and Qwen3."""

import inspect
from dataclasses import dataclass
from typing import Any

from replica.errors import SetupError, one_line

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Keys that change what a model computes, with the values that we implement.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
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
_ROPE_TYPES = "default", "linear", "llama3", "yarn", "dynamic", "longrope"
# What configs call their context length. transformers itself maps some others to the first.
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_seq_length",
    "seq_length",
    "model_max_length",
)
_DEFAULT_MAX_POSITIONS = 2048


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # each layer's sliding window; 0 is full attention
    max_positions: int
    max_positions_reason: str = ""  # why, if config.json promises more or gives no length
    # The model_type, if transformers' code runs it. The fields from `norm_eps` on are then unused.
    transformers_backend: str = ""
    narrow_inputs: int = 0  # the embedding size, where it differs from `hidden_size`
    norm_eps: float = 0.0
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # QK norm
    rope_theta: float = 0.0
    rope_frequencies: tuple[float, ...] = ()  # none if they follow from `rope_theta` alone
    rope_scale: float = 1.0
    awq_group: int = 0  # AWQ's group size; -1 is one group for all inputs, and 0 is no AWQ

    @property
    def embedding_size(self) -> int:
        return self.narrow_inputs or self.hidden_size

    @property
    def attention_crossover(self) -> float:
        """The context length at which attention costs a token as many FLOPs as the matmuls do."""
        queries, keys = self.query_heads * self.head_size, self.kv_heads * self.head_size
        return self.hidden_size * (2 * queries + 2 * keys + 3 * self.mlp_size) / (2 * queries)

    def check_ranks(self, ranks: int) -> None:
        """Check a tensor-parallel size.

        Each rank takes whole heads. KV heads are replicated where there are fewer of them than
        ranks.
        """
        queries, keys = self.query_heads, self.kv_heads
        sizes = [n for n in range(1, queries + 1) if not (queries % n or (keys % n and n % keys))]
        if ranks not in sizes:
            raise SetupError(
                f"tensor_parallel_size is {ranks}, which does not divide the model's {queries} "
                f"attention head{'s' * (queries > 1)} and {keys} KV head{'s' * (keys > 1)}: "
                f"use one of {', '.join(map(str, sizes))}"
            )


def reading_needs_torch(raw: dict[str, Any]) -> bool:
    """Whether it takes torch to read this config.json: for scaled RoPE, or for another family."""
    return raw.get("model_type") not in (*FAMILIES,) or _rope_section(raw)[0] != "default"


def read_architecture(raw: dict[str, Any]) -> Architecture:
    """Read config.json through transformers, which knows each family's defaults and older keys."""
    family = raw.get("model_type")
    for name in raw.get("architectures") or ():
        require("architectures", name, (FAMILIES[str(family)],))
    for key, values in _IMPLEMENTED.items():
        if raw.get(key) is not None:
            require(key, raw[key], values)
    rope_type, rope = _rope_section(raw)
    require("rope_type", rope_type, _ROPE_TYPES)
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    for key, value in rope.items():
        if isinstance(value, dict) or key.startswith("mrope") or key == "llama_4_scaling_beta":
            require(f"rope_parameters.{key}", value, ())

    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:
        raise SetupError(f"config.json is not valid: {one_line(error)}") from error
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    if head_size % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("head_dim must be even, and num_key_value_heads must divide the heads")
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    try:
        frequencies, scale = _scaled_rope(config)
        theta = float(config.rope_parameters["rope_theta"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        kind = config.rope_parameters["rope_type"]
        raise SetupError(
            f"config.json's settings for {kind} RoPE are not valid: {error}"
        ) from error
    positions, positions_reason = max_positions(config)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        windows=layer_windows(config),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norms=family == "qwen3",
        max_positions=positions,
        max_positions_reason=positions_reason,
        rope_theta=theta,
        rope_frequencies=frequencies,
        rope_scale=scale,
        awq_group=_awq_group(raw.get("quantization_config")),
    )


def require(key: str, value: Any, implemented: tuple[Any, ...]) -> None:
    """Refuse a config.json value that is not one of those implemented."""
    if value not in implemented:
        shown = "" if isinstance(value, dict) else f" = {value!r}"
        others = f" (supported: {', '.join(map(str, implemented))})" if implemented else ""
        raise SetupError(f"config.json has {key}{shown}, which is not supported{others}")


def _awq_group(config: Any) -> int:
    if config is None:
        return 0
    if not isinstance(config, dict):
        raise SetupError("config.json has a quantization_config that is not an object")
    # AutoAWQ writes `version`, and transformers `format`.
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    require("quantization_config.quant_method", config.get("quant_method"), ("awq",))
    require("quantization_config.version", layout, ("gemm",))
    require("quantization_config.bits", config.get("bits", 4), (4,))
    require("quantization_config.zero_point", config.get("zero_point", True), (True,))
    group = config.get("group_size", 128)
    if type(group) is not int or not (group == -1 or (group > 0 and group % 32 == 0)):
        require("quantization_config.group_size", group, ("multiples of 32", -1))
    return int(group)


def layer_windows(config: Any) -> tuple[int, ...]:
    """Each layer's sliding window, with 0 for full attention."""
    window = getattr(config, "sliding_window", None) or 0
    # A model that does not declare the key ignores it, and so does Moshi's mask.
    declared = inspect.signature(type(config).__init__).parameters.keys() | dir(type(config))
    if "sliding_window" not in declared or config.model_type == "moshi":
        require("sliding_window", window, (0,))
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        layer_types = ["sliding_attention"] * config.num_hidden_layers
    for kind in layer_types:
        require("layer_types", kind, ("full_attention", "sliding_attention"))
    return tuple(window if kind == "sliding_attention" else 0 for kind in layer_types)


def _rope_section(raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """RoPE's type and its parameters, under their present names or their older ones."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    return rope.get("rope_type", rope.get("type", "default")), rope


def _scaled_rope(config: Any) -> tuple[tuple[float, ...], float]:
    """RoPE's inverse frequencies and its attention scaling factor. They take torch to compute."""
    if (kind := config.rope_parameters["rope_type"]) == "default":
        return (), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return tuple(frequencies.tolist()), float(scale)


def max_positions(config: Any) -> tuple[int, str]:
    """The longest context that can be served, and why, unless it is all that the config gives.

    `dynamic` and `longrope` stop at the original length. Past it their frequencies change with a
    sequence's length, and so the keys that were cached earlier would be wrong.
    """
    lengths = (getattr(config, key, None) for key in _LENGTH_KEYS)
    if not (configured := int(next(filter(None, lengths), 0))):
        return _DEFAULT_MAX_POSITIONS, "config.json has no max_position_embeddings"
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [section for section in rope.values() if isinstance(section, dict)]
    for section in per_layer_type or [rope]:
        if (kind := section.get("rope_type")) == "longrope":
            original, extended = int(section["original_max_position_embeddings"]), configured
        elif kind == "dynamic":
            original, extended = configured, int(configured * (section.get("factor") or 1))
        else:
            continue
        if original < extended:
            return original, (
                f"past that, {kind} RoPE changes its frequencies and invalidates the KV cache, "
                f"so config.json's {extended} tokens are not supported"
            )
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen extends its context by adding YaRN and leaving max_position_embeddings unchanged.
        return max(configured, int(rope["factor"] * rope["original_max_position_embeddings"])), ""
    return configured, ""
