import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from replica.worker.cores import CpuSample, FreeCores, idle_seconds
from replica.worker.device import make_thread_adjuster
from tests.support.engines import spec_of


def counts(free_cores, max_cores=4, initial_cores=2):
    """The count at each second, given the cores that others left free in the one before."""
    readings = [CpuSample(at=0.0, available_s=0.0)]
    for free in free_cores:
        last = readings[-1]
        readings.append(CpuSample(at=last.at + 1, available_s=last.available_s + free))
    cores = FreeCores(max_cores, initial_cores, iter(readings).__next__)
    return [cores.count(reading.at) for reading in readings]


def test_it_takes_the_cores_that_others_leave():
    assert counts([4.0, 3.6, 2.0, 1.33, 0.1, 60.0]) == [2, 4, 4, 2, 1, 1, 4]


def test_replicas_share_a_containers_quota_however_idle_the_machine(tiny_model, monkeypatch):
    monkeypatch.setattr("replica.hardware.core_quota", lambda: 4)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr("replica.worker.cores._PERIOD_S", 0)
    monkeypatch.setattr("replica.worker.cores.idle_seconds", iter([0, 1e6]).__next__)
    kernels = SimpleNamespace(threads=4)
    make_thread_adjuster(spec_of(tiny_model, max_replicas=2), kernels)()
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
