"""Streams that share a replica's messages: what they get, and what happens when a call fails."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import pytest

from replica.streams import pace
from serve_app.client import feeds, replica_monitor
from tests.support.engines import continuation, prompt_of, spec_of
from tests.support.serving.lossy import answer, gateway, new_state, until

PROMPTS = [prompt_of(5, seed) for seed in range(4)]
EXPECTED = [[continuation(prompt, 20)] for prompt in PROMPTS]
pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def a_round_for_each_step(monkeypatch):
    monkeypatch.setattr(pace, "_MAX_INTERVAL_S", 0)


@pytest.fixture(scope="module")
def spec(tiny_model):
    return spec_of(tiny_model, kv_cache_tokens=4096, max_num_seqs=8, speculative_tokens=0)


@asynccontextmanager
async def under_way(spec, full=False):
    """Four streams, some tokens into their answers. Closing a stream's stack aborts it."""
    async with gateway(spec) as (dispatcher, client):
        client.full = full
        with ExitStack() as stack:
            states = [new_state(spec, prompt) for prompt in PROMPTS]
            stacks = [stack.enter_context(ExitStack()) for _ in states]
            for state, own in zip(states, stacks, strict=True):
                own.enter_context(dispatcher.dispatch(state))
            await until(lambda: client.sequences("a") == 4)
            await client.workers["a"].step(6)
            yield client, states, stacks, dispatcher


async def answers(client, states):
    client.workers["a"].running.set()
    return [await answer(state) for state in states]


def lengths(states):
    return [state.processors[0].num_tokens for state in states]


def test_a_step_is_one_message_and_no_call_outlives_the_streams(spec):
    async def main():
        async with under_way(spec) as (client, states, *_):
            client.view.update({})  # it drains
            client.messages.clear()
            before = lengths(states)
            await client.workers["a"].step(5)
            assert [len(batch) for batch in client.messages] == [4] * 5
            assert lengths(states) == [length + 5 for length in before]
            assert await answers(client, states) == EXPECTED
            await until(lambda: not client.open_calls())
            assert (len(client.streams), len(client.feed_calls)) == (4, 1)

    asyncio.run(main())


def test_only_first_and_last_tokens_overtake_the_pace(spec, monkeypatch):
    async def main():
        async with under_way(spec) as (client, states, _, dispatcher):
            monkeypatch.setattr(pace.Pace, "interval_s", lambda *_: 1e6)
            before = lengths(states)
            with dispatcher.dispatch(late := new_state(spec, [5], max_tokens=6)):
                await until(lambda: client.sequences("a") == 5)
                await client.workers["a"].step(5)
                assert lengths([*states, late]) == [*before, 1]
                await client.workers["a"].step(3)
                assert lengths([*states, late]) == [*before, 6]

    asyncio.run(main())


@pytest.mark.parametrize("drains", [False, True])
def test_streams_that_no_feed_can_reach_use_their_own_calls(spec, monkeypatch, drains):
    monkeypatch.setattr(feeds, "_UNUSED_S", 0)

    async def main():
        async with under_way(spec, full=True) as (client, states, *_):
            assert client.feeds._readers
            if drains:
                client.view.update({})
                await client.workers["a"].step(2)
                await until(lambda: not client.feeds._readers)
            assert await answers(client, states) == EXPECTED
            await until(lambda: not client.feeds._readers)
            assert (len(client.streams), client.feed_calls) == (4, [])

    asyncio.run(main())


@pytest.mark.parametrize("cancel", ["arrives", "is lost"])
def test_an_abort_leaves_the_other_streams_alone(spec, monkeypatch, cancel):
    monkeypatch.setattr(replica_monitor, "_PERIOD_S", 0.02 if cancel == "is lost" else 1e6)

    async def main():
        async with under_way(spec) as (client, states, stacks, _):
            stacks[0].close()
            if cancel == "arrives":
                client.calls[client.streams[0]].cancel()
            await until(lambda: client.sequences("a") == 3 and client.open_calls() == 3 + 1)
            assert await answers(client, states[1:]) == EXPECTED[1:]
            assert len(client.streams) == 4

    asyncio.run(main())


@pytest.mark.parametrize("fault", ["feed is cut", "own call is cut", "feed is abandoned"])
def test_answers_are_whole_though_a_message_is_lost(spec, fault):
    async def main():
        async with under_way(spec) as (client, states, *_):
            client.frozen.add("a")
            await client.workers["a"].step(2)
            if fault == "feed is abandoned":  # with those messages, and the replica never hears
                client.feeds._feeds["a"].timeout.reschedule(0)
                await until(lambda: not client.feeds._readers)
            else:
                calls = client.feed_calls if fault == "feed is cut" else client.streams
                client.calls[calls[0]].cancel()
            client.frozen.clear()
            assert await answers(client, states) == EXPECTED
            assert len(client.streams) > 4
            await until(lambda: not client.open_calls())

    asyncio.run(main())


def test_an_engines_failure_reaches_every_stream_of_its_feed(spec):
    async def main():
        async with under_way(spec) as (client, states, *_):
            await client.engines["a"].close()
            await until(lambda: all(state.observer.on_resume.called for state in states))

    asyncio.run(main())
