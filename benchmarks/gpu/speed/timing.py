"""Timing with CUDA events."""

from collections.abc import Callable, Sequence
from functools import cache
from statistics import median

import torch


def seconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def seconds_each(calls: Sequence[Callable[[], object]]) -> float:
    """Seconds per call, replayed as one CUDA graph to leave out Python's launch overhead."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return median(seconds(graph.replay) for _ in range(1 + len(calls))) / len(calls)


@cache
def copy_bandwidth(size: int, repeats: int, device: torch.device) -> float:
    """The bandwidth of a device-to-device copy: bytes read plus bytes written, per second."""
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    return 2 * size / min(seconds(lambda: target.copy_(source)) for _ in range(1 + repeats))
