"""Records a `torch.profiler` trace, in this process or in a worker process."""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.profiler import ProfilerActivity

from benchmarks.gpu.trace import Interval, device_intervals, trace_path

START, STOP = signal.SIGUSR1, signal.SIGUSR2


def interpreted() -> bool:
    """True under `--tiny`, where kernels run in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@contextmanager
def profiled() -> Iterator[None]:
    """Record a trace to `trace_path()`. It omits torch's operators, which slow the host."""
    os.environ["TEARDOWN_CUPTI"] = "0"  # as torch sets it for its own CUDA graphs, which may crash
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    activity = ProfilerActivity.CPU if interpreted() else ProfilerActivity.CUDA
    torch.cuda.synchronize()  # work that was launched earlier would look like idle time
    with torch.profiler.profile(activities=[activity]) as profile:
        yield
        torch.cuda.synchronize()
    unfinished = trace_path().with_name("unfinished.json.gz")
    profile.export_chrome_trace(str(unfinished))
    unfinished.replace(trace_path())


def profile_on_signals() -> None:
    """Make this worker process record a trace between the signals START and STOP."""
    stack = ExitStack()
    signal.signal(START, lambda *_: stack.enter_context(profiled()))
    signal.signal(STOP, lambda *_: stack.close())


def recorded_work() -> list[Interval]:
    """The intervals in which the device was busy in the last trace. Empty in the interpreter."""
    intervals = device_intervals(trace_path())
    assert intervals or interpreted(), "the profiler saw no kernel: CUPTI may not work here"
    return intervals
