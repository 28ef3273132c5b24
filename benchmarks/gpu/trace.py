"""Finds the device's busy and idle time in a `torch.profiler` trace.

CUDA events around a phase would not do: they count a host stall between two kernels as busy time.
"""

import gzip
import json
import math
import tempfile
from pathlib import Path
from typing import Any, TypeAlias

Interval: TypeAlias = tuple[float, float]  # in microseconds

TRACE_FILE = "trace.json.gz"
# Annotations and waits appear on the device's streams too, but they span its gaps.
_WORK = "kernel", "gpu_memcpy", "gpu_memset"
_WARMUP = 0.2  # of a trace, in which the steps in flight fill up again after the profiler's start


def trace_path() -> Path:
    """Where a child writes its trace: in the TMPDIR that the supervisor gives it and reads."""
    return Path(tempfile.gettempdir(), TRACE_FILE)


def device_intervals(path: Path) -> list[Interval]:
    """The union of the kernels and the copies on all streams, in order."""
    events = json.loads(gzip.decompress(path.read_bytes()), strict=False)["traceEvents"]
    work = [event for event in events if event.get("cat") in _WORK and event["ph"] == "X"]
    replays = {_correlation(e) for e in events if e.get("name", "").startswith("cudaGraphLaunch")}
    if replays and replays.isdisjoint(map(_correlation, work)):
        raise ValueError("the trace lacks the kernels of its CUDA graphs, which would look idle")
    merged: list[Interval] = []
    for begin, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in work):
        if merged and begin <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif begin < end:  # an event whose times were lost has zeros for both
            merged.append((begin, end))
    return merged


def busy_us(intervals: list[Interval], since: float = -math.inf) -> float:
    return sum(max(0.0, end - max(begin, since)) for begin, end in intervals)


def idle_share(intervals: list[Interval]) -> float:
    """The fraction of time that the device is idle, from the warm-up to its last work."""
    first, last = intervals[0][0], intervals[-1][1]
    since = first + _WARMUP * (last - first)
    return 1 - busy_us(intervals, since) / (last - since)


def _correlation(event: dict[str, Any]) -> Any:
    """The id that links a kernel to the CUDA call that launched it."""
    return event.get("args", {}).get("correlation")
