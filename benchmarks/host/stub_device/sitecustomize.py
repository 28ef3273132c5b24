"""On PYTHONPATH, this gives each worker process a GPU that computes nothing.

The host's code all runs, on small CPU tensors. Triton launches, graph replays and matrix products
do nothing. A step ends at the moment when the host first waits for it, so the host is never idle
and never finds a result early. The time between steps is then the shortest step of a real device
that would hide the host.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from itertools import cycle
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

_UNWAITED_S = 0.1  # a step that the host never waits for ends after this long
_H100 = SimpleNamespace(
    major=9, multi_processor_count=132, shared_memory_per_multiprocessor=228 << 10
)
_TOKEN_S, _FIXED_COST = 33e-6, 180.0  # an 8B model's, which decide how much is drafted
_VOCAB, _ROWS = 32000, 256
_COMMON_TOKENS = 2000  # outputs use the first this many ids, as measure.py's prompts do


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _returns(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


class _Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._ends = 0.0

    def record(self) -> None:
        self._ends = time.monotonic() + _UNWAITED_S

    def synchronize(self) -> None:
        self._ends = 0.0

    def query(self) -> bool:
        return time.monotonic() > self._ends

    def elapsed_time(self, end: object) -> float:
        return 1.0


def _install() -> None:
    import torch
    import triton

    from replica.worker import device, warmup
    from warmroute_kernels.gpu.kernels import GpuKernels

    stream = SimpleNamespace(wait_stream=_nothing, wait_event=_nothing)
    logits, empty = torch.zeros(_ROWS, _VOCAB), torch.empty
    picks = cycle(torch.randint(_COMMON_TOKENS, (4099, _ROWS), generator=torch.manual_seed(0)))

    def launch(kernel: Any, *arguments: Any, **_: Any) -> None:
        if kernel.fn.__name__ == "draw":
            arguments[2].copy_(next(picks)[: len(arguments[2])])

    def linear(_: object, x: torch.Tensor, weight: Any) -> torch.Tensor:
        outputs = len(weight[0])
        return logits[: len(x)] if outputs == _VOCAB else x.new_empty(len(x), outputs)

    stubs: dict[Any, dict[str, Any]] = {
        torch: {"empty": lambda *shape, pin_memory=False, **more: empty(*shape, **more)},
        torch.Tensor: {"pin_memory": torch.Tensor.clone, "record_stream": _nothing},
        torch.cuda.nvtx: {"range": _returns(nullcontext())},
        torch.cuda: {
            "Event": _Event,
            "Stream": _returns(stream),
            "current_stream": _returns(stream),
            "stream": _returns(nullcontext()),
            "CUDAGraph": _returns(SimpleNamespace(replay=_nothing)),
            "graph": _returns(nullcontext()),
            "graph_pool_handle": _nothing,
            "mem_get_info": _returns((80 << 30, 80 << 30)),
            "get_device_name": _returns("no GPU"),
            "get_device_properties": _returns(_H100),
        },
        triton.JITFunction: {"run": launch},
        GpuKernels: {"linear": linear, "argmax": lambda _, x: next(picks)[: len(x)].clone()},
        device: {"init_gpu": _returns(torch.device("cpu"))},
        warmup: {"measure_speed": _returns((_TOKEN_S, _FIXED_COST))},
    }
    for owner, attributes in stubs.items():
        patch.multiple(owner, **attributes).start()
    torch.set_num_threads(1)


if "replica.worker" in sys.orig_argv:
    _install()
