"""Measures how many cores are currently free for this process.

Threads spin while they wait for each other, so more threads than free cores is many times slower.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_PERIOD_S = 0.25
_MAX_LOAD = 0.6  # others, such as a gateway, may use this much of a core that counts as free
# In /proc/stat: idle, iowait and steal. Fewer threads would not get stolen time back.
_IDLE_COLUMNS = 4, 5, 8


def idle_seconds() -> float | None:
    """The total idle time of the processors that this process may use. None except on Linux."""
    try:
        lines = Path("/proc/stat").read_text().splitlines()
    except OSError:
        return None
    allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [words for words in map(str.split, lines) if words[0] in allowed]
    ticks = sum(int(words[column]) for words in rows for column in _IDLE_COLUMNS)
    return ticks / os.sysconf("SC_CLK_TCK") if ticks else None


class CpuSample(NamedTuple):
    at: float  # on the monotonic clock
    available_s: float  # the processor time so far that was idle or used by this process


def sample_cpu() -> CpuSample | None:
    idle = idle_seconds()
    if idle is None:
        return None
    return CpuSample(at=time.monotonic(), available_s=idle + time.process_time())


class FreeCores:
    def __init__(
        self,
        max_cores: int,
        initial_cores: int,
        measure: Callable[[], CpuSample | None] = sample_cpu,
    ) -> None:
        """The count is `initial_cores` until there is a measurement."""
        self._max_cores, self._count, self._measure = max_cores, initial_cores, measure
        self._last = measure()

    def count(self, now: float) -> int:
        before = self._last
        if before and now >= before.at + _PERIOD_S:
            self._last = after = self._measure()
            if after:
                free = (after.available_s - before.available_s) / (after.at - before.at)
                self._count = max(1, min(int(free + _MAX_LOAD), self._max_cores))
        return self._count
