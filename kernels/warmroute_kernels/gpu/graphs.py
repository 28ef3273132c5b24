"""CUDA graphs of the layers, one per capture size. A step is padded up to the next size."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warmroute_kernels.interface import Layers

# Above the largest size, Python launches kernels faster than they run, so a graph gains nothing.
_CAPTURE_SIZES = 1, 2, 4, 8, *range(16, 256, 16), *range(256, 1025, 64)
# Room for 256 page tables of 256k tokens. A step with more metadata runs eagerly.
_MAX_METADATA_SIZE = 1 << 22


class GpuPlan(NamedTuple):
    metadata: Tensor  # see `schedule` for the layout
    size: int  # tokens, with the padding
    programs: tuple[int, ...]  # grid sizes for the narrow tasks, the wide tasks and the merges
    window: "GpuPlan | None" = None  # for the KV groups from 1 on
    state_programs: tuple[int, ...] = ()  # grid sizes for short sequences, long ones and chunks


def graph_sizes(max_tokens: int) -> list[int]:
    """The capture sizes, up to and including the first that holds `max_tokens`."""
    if not max_tokens:
        return []
    too_small = sum(size < max_tokens for size in _CAPTURE_SIZES)
    return list(_CAPTURE_SIZES[: too_small + 1])


class CudaGraphRunner:
    """Runs the layers as CUDA graphs. The first call compiles kernels and captures every size."""

    def __init__(
        self, layers: Layers, sizes: list[int], dummy_plan: Callable[[int], GpuPlan]
    ) -> None:
        """`dummy_plan(size)` plans only padding, on grids big enough for any step of that size."""
        self._layers, self._sizes, self._dummy_plan = layers, sizes, dummy_plan
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._buffers: tuple[list[Tensor], list[Tensor]] | None = None

    def __call__(self, x: Tensor, plan: GpuPlan, *more: Tensor) -> Tensor:
        self._buffers = inputs, metadata = self._buffers or self._capture(x, *more)
        arrays = _metadata_of(plan)
        fits = all(len(array) <= _MAX_METADATA_SIZE for array in arrays)
        if plan.size not in self._graphs or not fits:
            result: Tensor = self._layers(x, plan, *more)
            return result
        _fill(inputs + metadata, [x, *more, *arrays])
        self._graphs[plan.size].replay()
        return inputs[0][: len(x)]

    def _capture(self, *like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [x.new_zeros(max(self._sizes, default=1), x.shape[1]) for x in like]
        arrays = _metadata_of(self._dummy_plan(len(inputs[0])))
        metadata = [a.new_zeros(_MAX_METADATA_SIZE if self._sizes else len(a)) for a in arrays]
        _fill(metadata, arrays)
        self._layers(inputs[0][:1], self._dummy_plan(1), *(x[:1] for x in inputs[1:]))

        gc.collect()  # an older graph must not be freed during a capture
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(self._sizes):  # smaller graphs reuse the largest one's memory
            (x, *more), plan = (x[:size] for x in inputs), self._dummy_plan(size)
            window = plan.window and plan.window._replace(metadata=metadata[1])
            plan = plan._replace(metadata=metadata[0], window=window)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._layers(x, plan, *more)  # cuBLAS and NCCL set themselves up on first use
            self._graphs[size] = graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                x.copy_(self._layers(x, plan, *more))
        return inputs, metadata


def _metadata_of(plan: GpuPlan) -> list[Tensor]:
    return [plan.metadata, plan.window.metadata] if plan.window else [plan.metadata]


def _fill(buffers: list[Tensor], values: list[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer[: len(value)].copy_(value)
