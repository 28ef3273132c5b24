"""Times the phases of a step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class HostClock:
    def __init__(self) -> None:
        self._phases: list[int] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._phases.append(int(1e6 * (time.perf_counter() - began)))

    def microseconds(self) -> list[int]:
        return self._phases


class DeviceClock:
    """A GPU runs behind the host, whose clock would bill the forward pass to the sampler."""

    def __init__(self) -> None:
        self._events: list[list[torch.cuda.Event]] = []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        with torch.cuda.nvtx.range(name):
            self._events[-1][0].record()
            yield
            self._events[-1][1].record()

    def microseconds(self) -> list[int]:
        """Call it once the step's results have arrived. It then has nothing to wait for."""
        return [int(1e3 * start.elapsed_time(end)) for start, end in self._events]
