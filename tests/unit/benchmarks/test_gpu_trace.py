"""Idle time from a trace. The device's events have the fields that `torch.profiler` exports."""

import gzip
import json

import pytest

from benchmarks.gpu.trace import busy_us, device_intervals, idle_share

EPOCH = 6_400_000_000_000.0  # times are microseconds, and far from 0


def event(category, begin, end, name="attend", stream=7, correlation=1):
    place = {"pid": 0, "tid": stream, "args": {"stream": stream, "correlation": correlation}}
    times = {"ts": EPOCH + begin, "dur": end - begin}
    return {"ph": "X", "cat": category, "name": name} | place | times


@pytest.fixture
def read(tmp_path):
    def read(*events):
        others = [
            {"ph": "M", "name": "process_name", "ts": EPOCH, "pid": 0, "args": {"name": "python"}},
            {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": 1, "ts": EPOCH, "bp": "e"},
            event("Trace", -9000, 9000, "PyTorch Profiler (0)"),
            event("gpu_user_annotation", 0, 1000, "forward"),
            event("cuda_sync", 0, 1000, "Stream Wait Event"),
            event("cuda_runtime", -10, 900, "cudaGraphLaunch"),
        ]
        trace = {"schemaVersion": 1, "traceEvents": [*others, *events]}
        (tmp_path / "trace.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode()))
        return device_intervals(tmp_path / "trace.json.gz")

    return read


def test_a_stall_inside_a_phase_is_idle_and_overlaps_count_once(read):
    intervals = read(
        event("kernel", 700, 1000),
        event("kernel", 0, 50),  # the gap after it is in the warm-up, which ends at 200
        event("kernel", 150, 400),
        event("gpu_memcpy", 160, 170, "Memcpy HtoD (Pinned -> Device)", stream=13),
        event("gpu_memcpy", 390, 450, "Memcpy HtoD (Pinned -> Device)", stream=13),
        event("gpu_memset", 450, 500, "Memset (Device)"),
        event("kernel", -EPOCH, -EPOCH),
    )
    assert busy_us(intervals) == 50 + 350 + 300
    assert idle_share(intervals) == pytest.approx(200 / 800)


def test_graphs_whose_kernels_are_missing_give_no_figure(read):
    with pytest.raises(ValueError, match="lacks the kernels of its CUDA graphs"):
        read(event("kernel", 900, 1000, "draw", correlation=2))
