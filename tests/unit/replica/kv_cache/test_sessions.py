"""Agents' sessions in one engine: which count as live, and in which order they are evicted."""

import math
from random import Random

import pytest

from replica.kv_cache.live_sessions import LIVE_S
from replica.kv_cache.return_times import ReturnTimes
from replica.protocol.block_hashes import hash_blocks, root_hash
from replica.protocol.requests import SessionEnd
from tests.support.engines import FakeWorker, Harness, prompt_of, spec_of

B = 16
SYSTEM = prompt_of(4 * B, seed=99)


class Agents(Harness):
    """Each session has the system prompt, and 10 blocks of its own."""

    def __init__(self, model, blocks, **settings):
        spec = spec_of(model, kv_cache_tokens=blocks * B, max_step_ms=1e6, **settings)
        super().__init__(spec, FakeWorker(spec, prefill_s_per_token=1e-6))

    def prompt(self, session):
        return SYSTEM + prompt_of(10 * B + 1, session)

    def turn(self, session, after_s=1.0, is_agent_turn=True):
        """Return how many of its own blocks were reused."""
        self.now += after_s
        name = self.add(self.prompt(session), max_tokens=1, is_agent_turn=is_agent_turn)
        self.drain()
        return self.cached(name) // B - 4

    def end(self, session, moved=False):
        hashes = hash_blocks(root_hash(self.spec.fingerprint, ""), self.prompt(session), B)
        self.engine.end_session(SessionEnd(hashes, moved))

    def live(self):
        load = self.engine.stats().load
        return load.sessions, load.session_blocks


def test_live_sessions_count_what_they_share_once_and_stop_counting(tiny_model):
    agents = Agents(tiny_model, 64)
    agents.turn(0, is_agent_turn=False)
    assert agents.live() == (0, 0)
    for session in 1, 2, 3, 1:
        agents.turn(session)
    assert agents.live() == (3, 4 + 3 * 10)
    agents.end(2)
    assert agents.live() == (2, 4 + 2 * 10)
    agents.add(agents.prompt(3) + prompt_of(50), max_tokens=1, is_agent_turn=True)
    assert agents.live() == (1, 4 + 10)  # its blocks now count as a request's
    agents.drain()
    assert agents.live() == (2, 4 + 10 + 13)
    agents.now += LIVE_S
    assert agents.live() == (0, 0)


@pytest.mark.parametrize("moved", [False, True], ids=["called no tool", "moved"])
def test_a_session_that_has_ended_goes_before_an_older_one_that_waits_for_a_tool(tiny_model, moved):
    agents = Agents(tiny_model, 4 + 2 * 10 + 2)
    agents.turn(1), agents.turn(2)
    agents.end(2, moved)
    agents.turn(3)
    assert agents.turn(1) == 10


def test_a_queued_turn_keeps_its_blocks_from_the_one_before_it(tiny_model):
    agents = Agents(tiny_model, 4 + 2 * 10 + 2, max_num_seqs=1)
    agents.turn(1), agents.turn(2, after_s=600)
    agents.now += 1
    agents.add(agents.prompt(3), max_tokens=1)
    agents.now += 20  # too late to overtake it
    queued = agents.add(agents.prompt(1), max_tokens=1)
    agents.drain()
    assert agents.cached(queued) == 14 * B


def test_of_sessions_that_rank_alike_the_oldest_goes_whole(tiny_model):
    agents = Agents(tiny_model, 4 + 3 * 10 + 1)
    for session in 1, 2, 3, 4:
        agents.turn(session, after_s=0)
    assert [agents.turn(session, after_s=0) for session in (4, 3, 2)] == [10] * 3


def test_when_sessions_outgrow_the_cache_most_stay_whole(tiny_model):
    """Five take turns in room for four, so LRU evicts each just before it is back."""

    def whole(policy):
        agents = Agents(tiny_model, 4 + 4 * 10 + 1, eviction_policy=policy)
        agents.engine.check = lambda: None
        return [agents.turn(turn % 5, after_s=2.5) for turn in range(200)][100:].count(10)

    assert whole("lru") == 0
    assert whole("reuse") > 50


def test_the_worth_of_a_prefix_is_its_rate_of_return():
    """For exponential waits that is the same at any age. Most are cut short by eviction."""
    rng, returns = Random(0), ReturnTimes([1.0, 1.0])
    for _ in range(3000):
        for reuse_class, mean_s in enumerate([10, 200]):
            wait_s, evicted_s = rng.expovariate(1 / mean_s), rng.uniform(0, 60)
            returns.observe((reuse_class, min(wait_s, evicted_s), 1, wait_s < evicted_s))
    returns.update([])
    for age_s in 0, 3, 12:
        assert returns.hits_per_second(0, age_s) == pytest.approx(1 / 10, rel=0.25)
        assert returns.hits_per_second(1, age_s) == pytest.approx(1 / 200, rel=0.5)
    assert 0 < returns.hits_per_second(0, 1e9) < returns.hits_per_second(0, 1e4) < math.inf
