"""Which requests are held to keep sessions cached, where the others go, and what replicas hear."""

import asyncio
import math
from dataclasses import replace

import pytest

from replica.input_processor import make_request
from replica.text.output_processor import OutputProcessor
from router.admission import admitting
from router.ranking import Candidate, RoutingRequest, plan_fetch, rank
from router.view import FleetView
from serve_app.client import dispatcher as dispatcher_module
from serve_app.client import replica_monitor
from tests.support.engines import FakeWorker, Harness, prompt_of, spec_of
from tests.support.serving.lossy import answer, gateway, new_state, until

TURN = RoutingRequest(80_000, None, 0, is_agent_turn=True)  # 8 s of prefill
EMPTY = {"active_tokens": 0, "session_tokens": 0, "stored_tokens": 0, "streams": 0}


def replica(name="a", **state):
    """By default it has room for half of TURN."""
    full = Candidate(name, 0, 0.0, 1, 400_000, 400_000, "", 1e-4, -math.inf)
    state = {"active_tokens": 100_000, "session_tokens": 260_000} | state
    return replace(full, **{"agent_tokens": state["session_tokens"]} | state)


@pytest.mark.parametrize(
    ("state", "waited_s", "is_admitted"),
    [
        ({}, 0, False),
        ({"session_tokens": 200_000}, 0, True),
        ({"session_tokens": 200_000}, 20, False),  # those that can still be on time go first
        ({"session_tokens": 150_000}, 20, True),
        ({"session_tokens": 200_000, "pending_prefill_work": 30_000}, 0, False),
        ({"capacity": 1_000_000, "pending_prefill_work": 30_000}, 20, True),
        ({"active_tokens": 0, "session_tokens": 400_000}, 0, True),  # an idle device
        ({"active_tokens": 390_000, "session_tokens": 0}, 0, True),  # no session is at stake
        ({"active_tokens": 390_000, "session_tokens": 0, "agent_tokens": 390_000}, 0, False),
        ({"session_tokens": 1000, "pending_prefill_work": 30_000}, 20, True),
        ({"hit": 70_000, "session_tokens": 300_000}, 0, True),  # a session that is cached
        ({"prefill_s_per_token": 1e-6}, 5, True),  # too cheap to wait for any longer
    ],
)
def test_a_long_prompt_waits_for_room(state, waited_s, is_admitted):
    assert bool(admitting(TURN, [replica(**state)], waited_s)) is is_admitted


def test_a_short_prompt_and_one_that_the_store_has_are_never_held():
    full = replica(session_tokens=300_000, store_s_per_token=1e-5)
    assert not admitting(TURN, [full], 0)
    assert admitting(replace(TURN, prompt_tokens=5000), [full], 0)
    assert admitting(replace(TURN, store_hit=78_000), [full], 0)


def test_a_read_from_the_store_is_planned_only_where_it_beats_computing():
    stored = replace(TURN, store_hit=64_000)
    assert plan_fetch(stored, replica(store_s_per_token=1e-5)) == (
        64_000,
        pytest.approx(0.64),
        True,
    )
    assert plan_fetch(stored, replica(store_s_per_token=2e-4)) is None


def test_a_new_session_goes_where_sessions_are_fewest_though_all_caches_are_full():
    replicas = [replica("a"), replica("b", session_tokens=50_000, streams=3)]
    assert rank(TURN, replicas)[0].id == "b"


def test_a_quick_copy_does_not_take_a_session_from_a_busy_replica_to_a_full_one():
    home = replica("home", hit=78_000, pending_prefill_work=100_000)
    request = replace(TURN, peer_hit=78_000)
    full, empty = (replica("other", copy_s_per_token=1e-6, **state) for state in ({}, EMPTY))
    assert rank(request, [home, full])[0].id == "home"
    assert rank(request, [home, empty])[0].id == "other"


def agent_turn(spec, prompt, calls_tool=False, **options):
    state = new_state(spec, prompt, **options)
    state.processors[0] = Agent(replace(state.processors[0].request, is_agent_turn=True), None)
    state.processors[0].calls_tool = calls_tool
    return state


class Agent(OutputProcessor):
    """The fake model writes no text, so the test says whether its answer was a call."""

    def add(self, output):
        ended_here = super().add(output)
        if output.finish and self.calls_tool:
            self.choices[0].finish_reason = "tool_calls"
        return ended_here


@pytest.fixture
def spec(tiny_model, monkeypatch):
    monkeypatch.setattr(replica_monitor, "_PERIOD_S", 0.01)
    monkeypatch.setattr(replica_monitor, "_SILENT_ROUNDS", math.inf)
    monkeypatch.setattr(dispatcher_module, "HOLD_POLL_S", 0.01)
    return spec_of(tiny_model, kv_cache_tokens=1024)


def report(client):
    client.view.update({name: engine.core.stats() for name, engine in client.engines.items()})
    return {name: stats.load.sessions for name, stats in client.view.snapshot().items()}


def run(test):
    asyncio.run(asyncio.wait_for(test(), 30))


def test_a_replica_hears_that_a_session_has_moved_or_has_ended_its_turn(spec):
    async def test():
        async with gateway(spec, "ab") as (dispatcher, client):

            async def turn(length, away_from, calls_tool):
                client.view.choose = lambda *a: choose(a[0], {"a", "b"} - {away_from}, "prefix")
                with dispatcher.dispatch(state := agent_turn(spec, prompt_of(length), calls_tool)):
                    await answer(state)
                    await asyncio.sleep(0.05)

            choose = client.view.choose
            for worker in client.workers.values():
                worker.running.set()
            await turn(200, "b", calls_tool=True)
            assert report(client) == {"a": 1, "b": 0}
            await turn(250, "a", calls_tool=True)
            await until(lambda: report(client) == {"a": 0, "b": 1})
            await turn(300, "a", calls_tool=False)
            await until(lambda: report(client) == {"a": 0, "b": 0})

    run(test)


@pytest.mark.parametrize("timeout_s", [90, 0.1, 0])
def test_a_held_request_goes_on_when_there_is_room_or_its_time_is_up(spec, timeout_s):
    spec = replace(spec, settings=replace(spec.settings, admission_timeout_s=timeout_s))

    async def test():
        async with gateway(spec) as (dispatcher, client):
            worker = client.workers["a"]
            worker.running.set()
            with dispatcher.dispatch(live := agent_turn(spec, prompt_of(500, 1), calls_tool=True)):
                await answer(live)
            worker.running.clear()
            with dispatcher.dispatch(busy := agent_turn(spec, prompt_of(200, 2))):
                await until(lambda: client.sequences("a"))
                report(client)
                with dispatcher.dispatch(new := agent_turn(spec, prompt_of(450, 3))):
                    if timeout_s == 90:
                        await until(lambda: new.observer.on_held.call_count > 10)
                        assert client.sequences("a") == 1
                        load = client.engines["a"].core.load  # which the autoscaler reads
                        await until(lambda: (load().held_requests, load().held_blocks) == (1, 28))
                    else:
                        await until(lambda: client.sequences("a") == 2)
                        assert new.observer.on_held.called is bool(timeout_s)
                    worker.running.set()
                    assert [len(tokens) for s in (busy, new) for tokens in await answer(s)] == [
                        20
                    ] * 2

    run(test)


def test_of_a_burst_only_those_that_fit_are_let_through(spec):
    harness = Harness(spec, FakeWorker(spec))
    harness.add(prompt_of(400), max_tokens=1, is_agent_turn=True)
    harness.drain()
    harness.add(prompt_of(20, 1), max_tokens=50)
    harness.step(), harness.step()
    (view := FleetView()).update({"a": harness.engine.stats()})
    burst = [make_request(spec, str(n), prompt_of(400, n), {}) for n in (2, 3, 4)]
    assert [view.must_hold(request, 0) for request in burst] == [False, True, True]
    view.drop_unaccepted("2")
    assert not view.must_hold(burst[1], 0)
