"""CUDA graphs of the layers, one for each size in a table. A smaller step is padded."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warmroute_kernels.interface import Layers

# Beyond the last, Python launches kernels faster than they run.
_SIZES = 1, 2, 4, 8, *range(16, 256, 16), *range(256, 1025, 64)
_STEP_VALUES = 1 << 22  # 256 page tables of 256k tokens; a larger step runs without a graph


class GpuPlan(NamedTuple):
    step: Tensor  # as `schedule` lays it out
    size: int  # tokens, with the padding
    programs: tuple[int, ...]  # to launch for the narrow tasks, the wide tasks and the merges


def graph_sizes(max_tokens: int) -> list[int]:
    """The table, as far as the first size that holds `max_tokens`."""
    return [*_SIZES[: sum(size < max_tokens for size in _SIZES) + 1]] if max_tokens else []


class Graphs:
    """The first call compiles every kernel and records every size."""

    def __init__(self, layers: Layers, sizes: list[int], idle: Callable[[int], GpuPlan]) -> None:
        """`idle` plans a step of padding, with programs enough for any step of its size."""
        self._layers, self._sizes, self._idle = layers, sizes, idle
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._buffers: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, plan: GpuPlan) -> Tensor:
        self._buffers = hidden, step = self._buffers or self._record(x)
        if plan.size not in self._graphs or len(plan.step) > len(step):
            result: Tensor = self._layers(x, plan)
            return result
        hidden[: len(x)].copy_(x)
        step[: len(plan.step)].copy_(plan.step)
        self._graphs[plan.size].replay()
        return hidden[: len(x)]

    def _record(self, like: Tensor) -> tuple[Tensor, Tensor]:
        hidden = like.new_zeros(max(self._sizes, default=1), like.shape[1])
        plan = self._idle(len(hidden))
        step = plan.step.new_zeros(_STEP_VALUES if self._sizes else len(plan.step))
        step[: len(plan.step)].copy_(plan.step)
        self._layers(hidden[:1], self._idle(1))

        gc.collect()  # an older graph must not be freed in the middle of a recording
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(self._sizes):  # the others then fit in the memory of the largest
            x, plan = hidden[:size], self._idle(size)._replace(step=step)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._layers(x, plan)  # cuBLAS and NCCL set themselves up on first use
            self._graphs[size] = graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                x.copy_(self._layers(x, plan))
        return hidden, step
