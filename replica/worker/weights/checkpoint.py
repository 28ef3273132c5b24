"""A checkpoint's tensors by name, each checked against the shape that the config implies."""

import math
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from replica.errors import SetupError
from replica.model_config.spec import ModelSpec

# Where a multimodal checkpoint keeps what a text-only one has under "model." and "lm_head.".
_LANGUAGE_MODEL = re.compile(
    r"(?:model\.)?language_model\.(?:model\.)?(?!lm_head\.)(.*)|(?:language_model\.)?(lm_head\..*)"
)
# A quantized checkpoint's calibration of activations and KV, which we scale as they are computed.
_STATIC_SCALES = re.compile(
    r"[._](input|output|act|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)$|_shape$"
)
_MIN_MAPPED_VALUES = 1 << 22


class Checkpoint:
    """Of a multimodal checkpoint it has only the language model, named as in a text-only one."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self._device, self.is_dummy = device, spec.settings.load_format == "dummy"
        self._is_quantized = spec.architecture.quantization is not None
        self._files: dict[Path, Any] = {}
        self._stored: dict[str, tuple[Path, str]] = {}  # each with its name in its file
        for path in [] if self.is_dummy else spec.files().weights():
            try:
                self._files[path] = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise SetupError(f"{path.name} is damaged: {error}") from error
            for stored in self._files[path].keys():  # noqa: SIM118
                # A language model that was saved alone may keep these names too.
                if match := _LANGUAGE_MODEL.fullmatch(stored):
                    self._stored[match[2] or f"model.{match[1]}"] = path, stored
                elif not spec.architecture.is_multimodal:
                    self._stored[stored] = path, stored
        self._unread = set(self._stored)

    def __contains__(self, name: str) -> bool:
        """True until the tensor is loaded."""
        return name in self._unread

    def has_stored(self, name: str) -> bool:
        return name in self._stored

    def load(
        self, name: str, *shape: int, part: tuple[slice, ...] = (), dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Load `part` of a float tensor."""
        if self.is_dummy:
            return self._dummy(name, shape)[part].to(dtype or self.dtype, copy=True)
        tensor = self.read(name)
        check_tensor(name, tensor, shape)
        return tensor[part].to(dtype or self.dtype).contiguous()

    def load_codes(
        self, name: str, *shape: int, part: tuple[slice, ...] = (), dtype: torch.dtype
    ) -> torch.Tensor:
        """Load `part` of a tensor that must be stored as `dtype`."""
        if self.is_dummy:
            bits = self._dummy(name, shape).view(torch.int32)[part]
            return bits if dtype == torch.int32 else bits.to(torch.uint8).view(dtype)
        tensor = self.read(name)
        check_tensor(name, tensor, shape, dtype)
        return tensor[part]

    def skip(self, *prefixes: str) -> None:
        """Allow tensors that the model does not use."""
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def read(self, name: str) -> torch.Tensor:
        """A tensor as it is stored. A large one is memory-mapped, so only what is used is read.

        Its file is opened again, so that the mapped pages are freed with the tensor. That parses
        the header, which is too slow for each of a mixture's tens of thousands of small tensors.
        """
        if name not in self._stored:
            raise SetupError(f"the checkpoint has no tensor {name}")
        self._unread.discard(name)
        path, stored = self._stored[name]
        tensor: torch.Tensor
        if math.prod(self._files[path].get_slice(stored).get_shape()) < _MIN_MAPPED_VALUES:
            tensor = self._files[path].get_tensor(stored)
        else:
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(stored)
        return tensor

    def check_all_loaded(self) -> None:
        """Refuse a checkpoint with a tensor left over: it needs a feature that the model lacks."""
        for name in sorted(self._unread):
            if not (name.endswith("rotary_emb.inv_freq") or self._is_quantizers_leftover(name)):
                raise SetupError(f"the checkpoint has the tensor {name}, which is not supported")

    def _is_quantizers_leftover(self, name: str) -> bool:
        """AutoGPTQ gave every layer a bias, and compressed-tensors gave FP8 zero points."""
        if self._is_quantized and name.endswith((".bias", ".weight_zero_point")):
            return not self.read(name).float().any()
        return self._is_quantized and bool(_STATIC_SCALES.search(name))

    def random(self, name: str, shape: tuple[int, ...], bound: float) -> torch.Tensor:
        """Uniform float32 values within `bound` of 0, which are the same on every replica."""
        values = torch.empty(shape, device=self._device)
        if values.is_meta:
            return values
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return values.uniform_(-bound, bound, generator=generator)

    def _dummy(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Scaled to keep activations near 1."""
        if re.search(r"norm(_\d)?\.weight$|scalar$|scale$", name):
            return torch.ones(shape, device=self._device)
        if name.endswith("dt_bias"):  # a state then remembers from 10 to 1,000 tokens
            return self.random(name, shape, math.log(10)) - math.log(100)
        bound = 0.005 if name.endswith("scales") else (3 / shape[-1]) ** 0.5
        return self.random(name, shape, bound)


def check_tensor(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> None:
    """With no `dtype`, it must have floats of 16 bits or more."""
    is_float = tensor.is_floating_point() and tensor.dtype.itemsize >= 2
    if tensor.shape != shape or not (tensor.dtype == dtype if dtype else is_float):
        kind = str(dtype or "floats").removeprefix("torch.")
        raise SetupError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, "
            f"but config.json implies {kind} of {list(shape)}"
        )
