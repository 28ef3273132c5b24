import os
import sys

import psutil
import pytest

from replica.worker.cores import FreeCores, idle_seconds


def counts(free_cores, most=4, share=2):
    """What it says at each second, given the cores that others left free in the one before."""
    readings = [(0.0, 0.0)]
    for free in free_cores:
        readings.append((readings[-1][0] + 1, readings[-1][1] + free))
    cores = FreeCores(most, share, iter(readings).__next__)
    return [cores.count(now) for now, _ in readings]


def test_it_takes_the_cores_that_others_leave():
    assert counts([4.0, 3.6, 2.0, 1.33, 0.1, 60.0]) == [2, 4, 4, 2, 1, 1, 4]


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
