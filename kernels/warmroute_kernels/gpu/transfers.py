"""Asynchronous copies between host and device."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device, stream: torch.cuda.Stream) -> Tensor:
    """Copy on `stream`, overlapping the running step. torch recycles the pinned buffers."""
    pinned, compute = torch.from_numpy(array).pin_memory(), torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        tensor = pinned.to(device, non_blocking=True)
    compute.wait_stream(stream)
    tensor.record_stream(compute)
    return tensor


class PinnedDownload:
    """Downloads several tensors in one copy. float64 holds every token id and logprob exactly."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        parts = [tensor.flatten() for tensor in tensors]
        joined = torch.cat([part.double() for part in parts]) if parts[1:] else parts[0]
        self._host = torch.empty(len(joined), dtype=joined.dtype, pin_memory=True)
        self._host.copy_(joined, non_blocking=True)
        self._done = torch.cuda.Event()
        self._done.record()

    def ready(self) -> bool:
        return bool(self._done.query())

    def arrays(self) -> list[NDArray[Any]]:
        self._done.synchronize()
        values = self._host.numpy()
        bounds = pairwise([0, *accumulate(shape.numel() for shape in self._shapes)])
        return [values[a:b].reshape(s) for (a, b), s in zip(bounds, self._shapes, strict=True)]
