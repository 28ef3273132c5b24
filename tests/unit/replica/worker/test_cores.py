import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from replica.worker.cores import FreeCores, idle_seconds
from replica.worker.device import thread_governor
from tests.support.engines import spec_of


def counts(free_cores, most=4, share=2):
    """What it says at each second, given the cores that others left free in the one before."""
    readings = [(0.0, 0.0)]
    for free in free_cores:
        readings.append((readings[-1][0] + 1, readings[-1][1] + free))
    cores = FreeCores(most, share, iter(readings).__next__)
    return [cores.count(now) for now, _ in readings]


def test_it_takes_the_cores_that_others_leave():
    assert counts([4.0, 3.6, 2.0, 1.33, 0.1, 60.0]) == [2, 4, 4, 2, 1, 1, 4]


def test_replicas_share_a_containers_quota_however_idle_the_machine(tiny_model, monkeypatch):
    monkeypatch.setattr("replica.hardware.core_quota", lambda: 4)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr("replica.worker.cores._PERIOD_S", 0)
    monkeypatch.setattr("replica.worker.cores.idle_seconds", iter([0, 1e6]).__next__)
    kernels = SimpleNamespace(threads=4)
    thread_governor(spec_of(tiny_model, max_replicas=2), kernels)()
    assert kernels.threads == 2


def test_where_nothing_can_be_measured_it_keeps_its_share():
    assert FreeCores(8, 3, lambda: None).count(1e9) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_time_is_what_psutil_reads():
    def reference():
        times = psutil.cpu_times(percpu=True)
        return sum(
            times[n].idle + times[n].iowait + times[n].steal for n in os.sched_getaffinity(0)
        )

    assert reference() - 0.1 <= idle_seconds() <= reference() + 0.1
