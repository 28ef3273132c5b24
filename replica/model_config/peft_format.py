"""Reads which matrices a PEFT adapter changes, from its config and its weights' header."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from replica.errors import SetupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_LANGUAGE_MODEL = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?")
# Of a multimodal model. Text never passes through them.
_ENCODERS = re.compile(
    r"(?:base_model\.model\.)?(?:model\.)?(?:visual|(?:vision|audio)_(?:tower|model)"
    r"|embed_(?:vision|audio)|multi_modal_projector)\."
)
_UNSUPPORTED_TENSORS = {
    r"lora_magnitude_vector": "DoRA",
    r"\.lora_embedding_|\.embed_tokens\.": "a change to the embeddings",
    r"\blm_head\.": "a change to lm_head",
    r"\.experts\.": "LoRA on experts",
    r"\.bias$": "a trained bias",
}

_FEATURES = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "modules that are trained in full",
    "target_parameters": "LoRA on experts",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "trained biases",
}
# Keys that may be set: we implement them, or they matter only in training. Any other that is true,
# a list or an object switches on a variant of LoRA.
_KNOWN_KEYS = {
    *("use_rslora", "rank_pattern", "alpha_pattern", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"),
    *("auto_mapping", "inference_mode", "runtime_config", "init_lora_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The others, such as PiSSA, also rewrite the base model's weights.
_PLAIN_INITS = None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"


class LoraModule(NamedTuple):
    """A linear layer whose output gains `scale * x @ A.T @ B.T`."""

    name: str  # as in a text-only model
    rank: int
    inputs: int
    outputs: int
    scale: float


def text_only_name(module: str) -> str:
    return _LANGUAGE_MODEL.sub("model.", module)


def factor_of(tensor: str) -> tuple[str, str] | None:
    """The `LoraModule.name` that a stored tensor belongs to, and "A" or "B"."""
    match = not _ENCODERS.match(tensor) and _FACTOR.fullmatch(tensor)
    return (text_only_name(match[1]), match[2]) if match else None


def check_config(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise SetupError(f"{CONFIG} has peft_type = {kind!r}, and only LORA is supported")
    for key, value in config.items():
        if value and isinstance(value, bool | list | dict) and key not in _KNOWN_KEYS:
            meaning = f" ({_FEATURES[key]})" if key in _FEATURES else ""
            raise SetupError(f"{CONFIG} has {key}{meaning}, which is not supported")
    init = config.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise SetupError(
            f"{CONFIG} has init_lora_weights = {init!r}, which changes the base model's weights: "
            "save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )


def read_modules(config: dict[str, Any], weights: Path) -> tuple[tuple[LoraModule, ...], int]:
    """Return the modules by name, and the number of tensors for image and audio encoders."""
    pairs, num_unused = defaultdict[str, dict[str, list[int]]](dict), 0
    for tensor, (dtype, shape) in sorted(_read_header(weights).items()):
        if _ENCODERS.match(tensor):
            num_unused += 1
            continue
        for pattern, feature in _UNSUPPORTED_TENSORS.items():
            if re.search(pattern, tensor):
                raise SetupError(f"the tensor {tensor} means {feature}, which is not supported")
        if not (match := _FACTOR.fullmatch(tensor)):
            raise SetupError(f"the tensor {tensor} is neither a lora_A nor a lora_B weight")
        if dtype not in DTYPES or len(shape) != 2 or not all(shape):
            raise SetupError(f"{tensor} is {dtype} {shape}, not a matrix of F32, F16 or BF16")
        pairs[match[1]][match[2]] = shape
    try:
        modules = sorted(_module(config, name, shapes) for name, shapes in pairs.items())
    except (re.error, TypeError, AttributeError) as error:
        raise SetupError(f"{CONFIG} is not valid: {error}") from None
    if not modules:
        raise SetupError(f"{WEIGHTS} has no weights for the language model")
    if len({module.name for module in modules}) < len(modules):
        raise SetupError(f"{WEIGHTS} has the same module under two names")
    return tuple(modules), num_unused


def _module(config: dict[str, Any], name: str, shapes: dict[str, list[int]]) -> LoraModule:
    if len(shapes) < 2:
        raise SetupError(f"{name} has only one of lora_A and lora_B")
    if not _is_targeted(config, name):
        raise SetupError(f"{name} has weights, but {CONFIG} does not target it")
    (rank, inputs), (outputs, b_rank) = shapes["A"], shapes["B"]
    configured = _for_module(config.get("rank_pattern"), name, config.get("r", 8))
    if not rank == b_rank == configured:
        found = f"lora_A of rank {rank} and lora_B of rank {b_rank}"
        raise SetupError(f"{name} has {found}, but {CONFIG} gives it r = {configured!r}")
    alpha = _for_module(config.get("alpha_pattern"), name, config.get("lora_alpha", 8))
    if not (isinstance(alpha, int | float) and abs(alpha) < 1e30):
        raise SetupError(f"{CONFIG} gives {name} lora_alpha = {alpha!r}, which is not a number")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return LoraModule(text_only_name(name), rank, inputs, outputs, scale)


def _for_module(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """The value of the first pattern that matches the name's last parts."""
    values = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(values, default)


def _is_targeted(config: dict[str, Any], name: str) -> bool:
    """Whether PEFT would use the module's weights. A text is a regex, and a list has suffixes."""

    def matches(patterns: str | list[str]) -> bool:
        if isinstance(patterns, str):
            return bool(re.fullmatch(patterns, name))
        return any(f".{name}".endswith(f".{suffix}") for suffix in patterns)

    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if matches(config.get("exclude_modules") or []):
        return False
    if not targets or (isinstance(targets, str) and targets.lower() == "all-linear"):
        return True
    if layers not in (None, []) and isinstance(targets, list) and name not in targets:
        index = re.search(r"\.(\d+)\.", name)
        if not index or int(index[1]) not in ([layers] if isinstance(layers, int) else layers):
            return False
    return matches(targets)


def _read_header(path: Path) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's dtype and shape."""
    try:
        with safe_open(path, "numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (t.get_dtype(), t.get_shape()) for name, t in tensors.items()}
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{WEIGHTS} is damaged: {error}") from None
