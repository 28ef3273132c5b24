"""The bytes that a decode step must read, and those of recurrent states that it must write."""

from replica.model_config.architecture import Architecture
from replica.model_config.spec import ModelSpec

_KV_VALUE_BYTES = {"float32": 4, "int8": 1, "fp8": 1, "int4": 0.5}


def bytes_read(spec: ModelSpec, sequences: int, context: float, tokens: float) -> float:
    """For `sequences` of `context` tokens each, and a step of `tokens` in all."""
    arch, kv = spec.architecture, 0.0
    if linear := arch.linear_attention:
        floats = linear.key_size * linear.value_width + (linear.conv_width - 1) * linear.channels
        kv += 2 * 4 * floats * len(linear.layers)
    for layer, window in enumerate(arch.windows):
        if layer in arch.linear_layers:
            continue
        shape = arch.attention_shape(layer)
        head = shape.head_size * _KV_VALUE_BYTES.get(spec.kv_dtype, 2)
        if spec.kv_dtype in ("int8", "fp8", "int4"):  # with scales and zeros
            head += 4 * (shape.head_size // 32 if spec.kv_dtype == "int4" else 1)
        kv += 2 * shape.kv_heads * head * min(context, window or context)
    return weight_bytes(arch, tokens) + sequences * kv


def weight_bytes(arch: Architecture, tokens: float) -> float:
    """The LM head, and the matrices that `tokens` use if each chooses its experts at random."""
    hidden, options, experts = arch.hidden_size, arch.options, arch.experts
    dense, expert = (_bytes_per_weight(arch, name) for name in ("o_proj", "experts.0.up_proj"))
    total = 2.0 * arch.vocab_size * hidden
    for layer in range(len(arch.windows)):
        shape, has_kv = arch.attention_shape(layer), layer < arch.num_kv_layers
        weights = 2 * shape.head_size * (arch.query_heads + shape.kv_heads * has_kv)
        weights += shape.head_size * arch.query_heads * arch.gated_attention
        if (linear := arch.linear_attention) and layer in linear.layers:
            weights = linear.channels + 2 * linear.value_width + 2 * linear.value_heads
        weights += 3 * (options.get("hidden_size_per_layer_input") or 0)
        mlp = arch.active_mlp_size * (2 if options.get("use_double_wide_mlp") and not has_kv else 1)
        if experts:
            mlp -= experts.top_k * experts.mlp_size
            chosen = experts.count * (1 - (1 - experts.top_k / experts.count) ** tokens)
            total += hidden * (3 * chosen * experts.mlp_size * expert + 2 * experts.count)
        total += hidden * (weights + 3 * mlp) * dense
    return total


def _bytes_per_weight(arch: Architecture, module: str) -> float:
    """With the scales and zeros, as the kernels hold them."""
    scheme = arch.quantization and arch.quantization.scheme_of(f"model.layers.0.mlp.{module}")
    if not scheme:
        return 2
    scale_bytes = 2 if scheme.symmetric and scheme.group_size < 128 else 4
    return scheme.bits / 8 + (scale_bytes / scheme.group_size if scheme.group_size > 0 else 0)
