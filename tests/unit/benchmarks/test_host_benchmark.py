"""`python -m benchmarks host` runs, and prints what it promises. No time is asserted."""

import json
import subprocess
import sys

import pytest

from tests.support.children import ROOT

pytest.importorskip("triton", reason="Triton is for Linux only")


def host(*flags):
    command = [sys.executable, "-m", "benchmarks", "host", *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_it_prints_the_time_for_each_batch_size():
    child = host("--json", "--repeats", "1", "--steps", "1")
    assert child.returncode == 0, child.stderr
    times = json.loads(child.stdout)["host_ms"]
    assert [*times] == ["1", "64", "256"]
    assert all(milliseconds > 0 for milliseconds in times.values())


def test_a_baseline_must_be_a_checkout(tmp_path):
    child = host("--baseline", tmp_path)
    assert child.returncode == 2
    assert "is not a checkout of warmroute" in child.stderr
