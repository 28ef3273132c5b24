"""Reads a hybrid model's Gated DeltaNet layers from transformers' config."""

from typing import Any

from replica.errors import SetupError
from replica.model_config.architecture import LinearAttentionShape
from replica.model_config.unsupported import require

LINEAR = "linear_attention"
# Keys that change these models' gates or convolution, with the values that are implemented.
# `mamba_ssm_dtype` is not among them: states are float32, which is the most that it asks for.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
}
_SHAPE_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}


def read_linear_attention(config: Any) -> LinearAttentionShape | None:
    """None if every layer has full attention."""
    for key, values in _IMPLEMENTED.items():
        if (value := getattr(config, key, None)) is not None:
            require(key, value, values)
    layers = tuple(n for n, kind in enumerate(config.layer_types) if kind == LINEAR)
    if not layers:
        return None
    if len(layers) == len(config.layer_types):  # snapshots of states hang from blocks of KV
        raise SetupError("config.json has no full_attention layer, and a model needs at least one")
    sizes = {name: getattr(config, key) for name, key in _SHAPE_KEYS.items()}
    for name, key in _SHAPE_KEYS.items():
        if sizes[name] < (least := 2 if name == "conv_width" else 1):
            require(key, sizes[name], (f"{least} or more",))
    if sizes["value_heads"] % sizes["key_heads"]:
        raise SetupError("linear_num_key_heads must divide linear_num_value_heads")
    return LinearAttentionShape(layers, **sizes)
