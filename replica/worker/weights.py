"""A checkpoint's tensors by name, each checked against the shape that the config implies."""

import zlib

import torch
from safetensors import SafetensorError, safe_open

from replica.errors import SetupError
from replica.model.spec import ModelSpec


class Checkpoint:
    def __init__(self, spec: ModelSpec) -> None:
        self._dtype = getattr(torch, spec.dtype)
        self._dummy = spec.settings.load_format == "dummy"
        self._unread = {}
        for path in [] if self._dummy else spec.files().weights():
            try:
                with safe_open(path, "pt") as file:
                    self._unread.update(dict.fromkeys(file.keys(), path))
            except SafetensorError as error:
                raise SetupError(f"{path.name} is damaged: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if self._dummy:
            return _random(name, shape).to(self._dtype)
        if name not in self._unread:
            raise SetupError(f"the checkpoint has no tensor {name}")
        # Opened for each tensor, so that its mapped pages go when the tensor does.
        with safe_open(self._unread.pop(name), "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape or tensor.dtype.itemsize < 2 or not tensor.is_floating_point():
            raise SetupError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json implies floats of {list(shape)}"
            )
        return tensor.to(self._dtype)

    def check_all_read(self) -> None:
        """A tensor that the model has no use for belongs to a feature that it lacks."""
        for name in self._unread:
            if not name.endswith("rotary_emb.inv_freq"):
                raise SetupError(f"the checkpoint has the tensor {name}, which is not supported")


def _random(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The same on every replica, and scaled to keep activations near 1."""
    if name.endswith("norm.weight"):
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    bound = (3 / shape[-1]) ** 0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
