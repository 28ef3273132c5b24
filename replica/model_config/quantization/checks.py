"""Finds a checkpoint's quantization, and refuses what would fail once its weights are there."""

from typing import Any

from replica.errors import SetupError
from replica.model_config.architecture import Architecture
from replica.model_config.files import ModelFiles
from replica.model_config.quantization.schemes import ALL_SHARE, GROUP_MULTIPLE, Scheme
from replica.settings import Settings


def with_quantization_config(config: dict[str, Any], files: ModelFiles) -> dict[str, Any]:
    """config.json, with a `quantization_config` at its top wherever the checkpoint keeps it."""
    if isinstance(config.get("quantization"), dict):
        raise SetupError("config.json has quantization, as MLX writes it, which is not supported")
    text = config.get("text_config")
    found = config.get("quantization_config")
    if found is None and isinstance(text, dict):
        found = text.get("quantization_config")
    if found is None:
        found = config.get("compression_config")  # compressed-tensors' first name for it
    if found is None and _has_file(files, "hf_quant_config.json"):
        raise SetupError(
            "the checkpoint has hf_quant_config.json: ModelOpt's formats are not supported"
        )
    if found is None and _has_file(files, "quantize_config.json"):
        found = {"quant_method": "gptq"} | files.read_json("quantize_config.json")
    if found is None:
        return config
    return config | {"quantization_config": found, "compression_config": None}


def _has_file(files: ModelFiles, name: str) -> bool:
    """A cached model must start without the hub, though its cache may not say that this is absent.

    A wrong guess is safe: quantized tensors that no config explains are refused as they load.
    """
    if any(files.folder.glob("*.safetensors")):
        return (files.folder / name).is_file()
    try:
        return files.find(name) is not None
    except SetupError:
        return False


def check_quantization(architecture: Architecture, settings: Settings) -> None:
    quantization = architecture.quantization
    if asked := settings.quantization:
        method = quantization.method if quantization else None
        if method != (None if asked == "int8" else asked.removesuffix("_marlin")):
            actual = f"quantized with {method}" if method else "not quantized"
            raise SetupError(f"quantization is {asked}, but the checkpoint is {actual}")
    for scheme in quantization.schemes if quantization else ():
        _check_activation_order(scheme, architecture, settings.tensor_parallel_size)
        _check_widths(scheme, architecture, settings.tensor_parallel_size)


def _check_activation_order(scheme: Scheme, architecture: Architecture, ranks: int) -> None:
    """A rank's inputs would be an uneven share of every group, and each expert has its order."""
    if scheme.activation_order and (ranks > 1 or architecture.experts):
        key = "desc_act" if scheme.layout.startswith("gptq") else "actorder"
        where = "in a mixture of experts" if architecture.experts else "with tensor_parallel_size"
        raise SetupError(
            f"config.json's quantization_config has {key}: activation order within groups is not "
            f"supported {where}"
        )


def _check_widths(scheme: Scheme, architecture: Architecture, ranks: int) -> None:
    """Ranks cut attention between heads, and an MLP between multiples of GROUP_MULTIPLE."""
    experts = architecture.experts
    mlp_size = experts.mlp_size if experts else architecture.mlp_size
    shared_size = architecture.shared_expert_size or mlp_size
    if ranks > 1 and (narrowest := min(mlp_size, shared_size)) < ranks * GROUP_MULTIPLE:
        raise SetupError(
            f"tensor_parallel_size is {ranks}, too large for a quantized MLP of width {narrowest}"
        )
    if scheme.group_size == ALL_SHARE:
        return
    needs = f"quantized groups of {scheme.group_size} need a multiple of {GROUP_MULTIPLE}"
    for what, width in (
        ("hidden size", architecture.hidden_size),
        ("MLP's width", mlp_size),
        ("shared expert's width", shared_size),
    ):
        if width % GROUP_MULTIPLE:
            raise SetupError(f"the model's {what} is {width}, but {needs}")
    if scheme.layout == "mxfp4":  # it leaves attention unquantized
        return
    shapes = map(architecture.attention_shape, range(len(architecture.windows)))
    widths = [architecture.query_heads // ranks * shape.head_size for shape in shapes]
    if linear := architecture.linear_attention:
        widths.append(linear.value_width // ranks)
    for width in widths:
        if not all(scheme.local_group_size(n * width, (n + 1) * width) for n in range(ranks)):
            raise SetupError(
                f"with tensor_parallel_size {ranks}, a rank's attention is {width} wide, "
                f"but {needs}"
            )
