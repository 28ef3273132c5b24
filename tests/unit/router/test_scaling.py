"""The scaling rule against a fluid model of a fleet, whose replicas take time to start."""

import random
from itertools import pairwise

import pytest

from replica.protocol.stats import EngineLoad
from router.scaling import History, Pressure, ScalingConfig, decide, pressure_of

RULES = ScalingConfig(
    min_replicas=1, max_replicas=10, target_ttft_s=2.0, max_num_seqs=256, down_delay_s=60
)
TICK_S, START_S = 0.5, 20


def sizes_under(load, seconds, rules=RULES):
    """The target at each second. `load(now)` is the seconds of prefill that arrive in a second."""
    history, target, backlog, sizes = History(), rules.min_replicas, 0.0, []
    ready_at = [0.0] * target
    for tick in range(int(seconds / TICK_S)):
        now = tick * TICK_S
        running = sum(at <= now for at in ready_at)
        backlog += load(now) * TICK_S
        done = min(backlog, running * TICK_S)
        backlog -= done
        requests = 4 * (backlog + done)
        if running:
            pressure = Pressure(backlog, 0.0, done / TICK_S, requests)
        else:
            pressure = Pressure(queued=requests)
        target = decide(rules, history, now, running, target, pressure)
        ready_at = (ready_at + [now + START_S] * target)[:target]
        sizes.append(target)
    return sizes[:: int(1 / TICK_S)]


def changes(sizes):
    return sum(a != b for a, b in pairwise(sizes))


@pytest.mark.parametrize("level", [0.3, 0.9, 1.0, 1.1, 2.0, 2.9, 4.5])
@pytest.mark.parametrize("noise", [0, 1], ids=["smooth", "noisy"])
def test_a_steady_load_settles_on_enough_replicas(level, noise):
    draw = random.Random(0).uniform
    sizes = sizes_under(lambda _: level * (1 + noise * draw(-1, 1)), 3600)
    assert changes(sizes[900:]) == 0
    assert level <= sizes[-1] <= level / 0.6 + 1


def test_it_goes_up_quickly_and_down_slowly():
    sizes = sizes_under(lambda now: 4.0 if 100 <= now < 400 else 0.1, 1200)
    assert sizes[99] == 1
    assert sizes[104] > 1
    assert sizes[100 + START_S + 10] >= 4
    assert min(sizes[130:460]) >= 4
    assert all(a - b <= 1 for a, b in pairwise(sizes))
    assert sizes[-1] == 1


@pytest.mark.parametrize("period", [30, 90, 180, 400])
def test_bursts_do_not_make_it_flap(period):
    sizes = sizes_under(lambda now: 3.0 if now % period < 10 else 0.1, 7200)
    assert changes(sizes[3600:]) == 0
    assert sizes[-1] > 1


def test_a_blip_adds_nothing():
    assert set(sizes_under(lambda now: 3.0 if 50 <= now < 51.5 else 0.1, 200)) == {1}


def test_from_zero_at_once_and_back_to_it():
    sizes = sizes_under(lambda now: 0.2 * (10 <= now < 12), 300, RULES._replace(min_replicas=0))
    assert (sizes[9], sizes[10], max(sizes), sizes[80], sizes[-1]) == (0, 1, 1, 1, 0)


def test_it_keeps_within_its_bounds():
    sizes = sizes_under(
        lambda now: 50.0 * (now < 100), 3000, RULES._replace(min_replicas=2, max_replicas=5)
    )
    assert (sizes[0], max(sizes), min(sizes), sizes[-1]) == (2, 5, 2, 2)


def settled(pressure):
    history, target = History(), 1
    for now in range(10):
        target = decide(RULES, history, now, 1, target, pressure)
    return target


def test_blocks_in_use_are_load_and_cached_blocks_are_not():
    idle = EngineLoad(0, 8, 0, 0, 100, 0, 0, 1e-3, 0.0)
    assert settled(pressure_of(idle._replace(used_blocks=5, cached_blocks=95), 0.1)) == 1
    assert settled(pressure_of(idle._replace(used_blocks=95), 0.1)) == 2


def test_live_sessions_are_load_while_their_tools_run():
    idle = EngineLoad(0, 0, 0, 0, 100, 0, 100, 1e-3, 0.0)
    full = idle._replace(sessions=5, session_blocks=95)
    assert settled(pressure_of(full, 0.1)) == 2
    assert settled(pressure_of(full._replace(host_blocks=100), 0.1)) == 1
    assert settled(pressure_of(full._replace(sessions=1), 0.1)) == 1  # it cannot be split


def test_many_cheap_requests_add_nothing_but_few_costly_ones_do():
    assert settled(Pressure(prefill_s=0.1, sequences=150)) == 1
    assert settled(Pressure(prefill_s=5.0, sequences=3)) == 3


def test_one_request_never_adds_a_replica_that_it_could_not_use():
    assert settled(Pressure(prefill_s=60.0, memory=1.0, sequences=1)) == 1


def test_requests_at_the_gateway_count():
    assert settled(Pressure(sequences=100, queued=400)) == 3
