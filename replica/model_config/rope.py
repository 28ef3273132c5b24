"""Reads RoPE's settings, and the context length that they allow."""

from dataclasses import dataclass, field
from typing import Any

from replica.errors import SetupError
from replica.model_config.unsupported import require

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
# Multimodal RoPE gives a token three positions. For text they are equal, which is plain RoPE.
MROPE_KEYS = "mrope_section", "mrope_interleaved"


@dataclass(frozen=True)
class Rope:
    theta: float = 0.0
    # Out of the fingerprint: they follow from config.json, and their last bits vary by processor.
    frequencies: tuple[float, ...] = field(default=(), repr=False)  # none if `theta` gives them
    scale: float = field(default=1.0, repr=False)
    # The leading share of a head that `theta`'s frequencies rotate. A family's options cover it.
    fraction: float = field(default=1.0, repr=False)


def rope_section(raw: dict[str, Any]) -> dict[str, Any]:
    """RoPE's parameters in config.json, under their present name or their older one."""
    return raw.get("rope_scaling") or raw.get("rope_parameters") or {}


def rope_type(section: dict[str, Any]) -> str:
    return str(section.get("rope_type", section.get("type", "default")))


def check_rope(section: dict[str, Any], extra_keys: tuple[str, ...] = ()) -> None:
    """Refuse what our RoPE does not do. A family may implement `extra_keys`."""
    if rope_type(section) != "proportional":  # which is frequencies of 0 for the unrotated part
        require("rope_type", rope_type(section), _ROPE_TYPES)
        if "partial_rotary_factor" not in extra_keys:
            require("partial_rotary_factor", section.get("partial_rotary_factor", 1), (1,))
    for key, value in section.items():
        if key in extra_keys:
            continue
        if isinstance(value, dict) or key.startswith("mrope") or key == "llama_4_scaling_beta":
            require(f"rope_parameters.{key}", value, ())


def check_partial_rope(fraction: Any, head_size: int) -> None:
    rotated = int(fraction * head_size) if isinstance(fraction, int | float) else 0
    if rotated not in range(2, head_size + 1, 2):
        shares = f"those that rotate an even number of a head's {head_size} dimensions"
        require("partial_rotary_factor", fraction, (shares,))


def read_rope(config: Any, layer_type: str) -> Rope:
    """From transformers' config for one type of layer. Scaled RoPE takes torch to compute."""
    by_type = layer_type in config.rope_parameters
    section = config.rope_parameters[layer_type] if by_type else config.rope_parameters
    if by_type:
        check_rope(section)
    try:
        theta = float(section["rope_theta"])
        if (kind := section["rope_type"]) == "default":
            return Rope(theta, fraction=float(section.get("partial_rotary_factor", 1)))
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](
            config, layer_type=layer_type if by_type else None
        )
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise SetupError(
            f"config.json's settings for {rope_type(section)} RoPE are not valid: {error}"
        ) from error
    return Rope(theta, tuple(frequencies.tolist()), float(scale))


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
