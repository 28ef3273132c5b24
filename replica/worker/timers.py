"""Timers for the phases of a step: forward, logits and sample."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class HostTimer:
    """Times phases by the host's clock, for kernels that have finished when they return."""

    def __init__(self) -> None:
        self._microseconds: list[int] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._microseconds.append(int(1e6 * (time.perf_counter() - start)))

    def microseconds(self) -> list[int]:
        return self._microseconds


class DeviceTimer:
    """Times phases with CUDA events.

    A GPU runs behind the host, so the host's clock would count the forward pass as sampling.
    """

    def __init__(self) -> None:
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._events.append((start, end))
        with torch.cuda.nvtx.range(name):
            start.record()
            yield
            end.record()

    def microseconds(self) -> list[int]:
        """Each phase's time. Call it after the step's download, when all events have completed."""
        return [int(1e3 * start.elapsed_time(end)) for start, end in self._events]
