"""How many cores are free for this process just now.

Threads spin while they wait for each other, so more threads than free cores is many times slower.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

_PERIOD_S = 0.25
_SHARED = 0.6  # a core counts as free while others use up to this much of it, as a gateway does


def idle_seconds() -> float | None:
    """Summed over the processors that this process may use. Only Linux says."""
    try:
        lines = Path("/proc/stat").read_text().splitlines()
    except OSError:
        return None
    allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [words for words in map(str.split, lines) if words[0] in allowed]
    # Idle, waiting for a disk, and taken by a hypervisor, which fewer threads would not get back.
    ticks = sum(int(words[column]) for words in rows for column in (4, 5, 8))
    return ticks / os.sysconf("SC_CLK_TCK") if ticks else None


def spare_seconds() -> tuple[float, float] | None:
    """The time, and the processor time so far that was this process's or nobody's."""
    idle = idle_seconds()
    return None if idle is None else (time.monotonic(), idle + time.process_time())


class FreeCores:
    def __init__(
        self,
        most: int,
        share: int,
        measure: Callable[[], tuple[float, float] | None] = spare_seconds,
    ) -> None:
        """`share` stands until there is a measurement."""
        self._most, self._count, self._measure = most, share, measure
        self._last = measure()

    def count(self, now: float) -> int:
        if self._last and now >= self._last[0] + _PERIOD_S:
            (then, before), self._last = self._last, self._measure()
            if self._last:
                free = (self._last[1] - before) / (self._last[0] - then)
                self._count = max(1, min(int(free + _SHARED), self._most))
        return self._count
