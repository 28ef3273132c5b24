"""Leases and signs of life, over a transport that loses cancels and can freeze."""

import asyncio
from dataclasses import replace

import pytest

from replica import async_engine
from replica.async_engine import AsyncEngine
from replica.input_processor import make_request
from replica.protocol.outputs import GatewayLoad
from replica.protocol.requests import Lease, LeaseRenewal
from serve_app.client import replica_monitor
from tests.support.engines import continuation, prompt_of, spec_of
from tests.support.serving.lossy import Worker, answer, gateway, new_state, until

ROUND_S = 0.02
pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr(replica_monitor, "_PERIOD_S", ROUND_S)
    monkeypatch.setattr(replica_monitor, "_ACCEPTED_WITHIN_S", ROUND_S)
    monkeypatch.setattr(async_engine, "_HEARTBEAT_S", ROUND_S)


@pytest.fixture
def spec(tiny_model):
    return spec_of(tiny_model, kv_cache_tokens=4096, max_num_seqs=8, speculative_tokens=0)


def test_an_engine_drops_a_request_whose_cancel_was_lost_and_keeps_the_others(spec):
    async def main():
        async with gateway(spec) as (dispatcher, client):
            with dispatcher.dispatch(kept := new_state(spec, prompt_of(5))):
                with dispatcher.dispatch(new_state(spec, prompt_of(6))):
                    await until(lambda: client.sequences("a") == 2)
                assert client.sequences("a") == 2
                await until(lambda: client.sequences("a") == 1)
                client.workers["a"].running.set()
                assert await answer(kept) == [continuation(prompt_of(5), 20)]
            assert len(client.streams) == 2

    asyncio.run(main())


def test_a_lease_outlives_an_older_renewal_and_other_gateways_but_not_silence(spec, monkeypatch):
    monkeypatch.setattr(async_engine, "_LEASE_S", 5 * ROUND_S)

    async def main():
        engine = AsyncEngine("a", spec, Worker(spec))
        request = replace(make_request(spec, "r", [5], {}), lease=Lease("mine", 7))
        updates = engine.generate(request)
        await anext(updates)
        engine.renew_leases(LeaseRenewal("mine", sent=7, numbers=frozenset()), GatewayLoad())
        engine.renew_leases(LeaseRenewal("other", sent=9, numbers=frozenset()), GatewayLoad())
        assert engine.core.load().running == 1
        assert not [output async for update in updates for output in update.outputs]
        assert engine.core.load().used_blocks == 0
        await engine.close()

    asyncio.run(main())


def test_a_silent_replica_is_given_up_though_serve_lists_it_and_is_taken_back(spec):
    async def main():
        async with gateway(spec, "ab") as (dispatcher, client):
            with dispatcher.dispatch(state := new_state(spec, prompt_of(5))):
                await state.wait_until_started()
                client.frozen.add(silent := state.replicas[0])
                (other,) = client.engines.keys() - client.frozen
                client.workers[other].running.set()
                assert await answer(state) == [continuation(prompt_of(5), 20)]
            assert [*client.view.snapshot()] == [other]
            client.frozen.clear()
            await until(lambda: len(client.view.names()) == 2 and not client.sequences(silent))

    asyncio.run(main())


def test_a_draining_replica_keeps_a_request_that_has_no_token_yet(spec):
    async def main():
        async with gateway(spec) as (dispatcher, client):
            with dispatcher.dispatch(state := new_state(spec, prompt_of(5))):
                await state.wait_until_started()
                client.view.update({})
                await asyncio.sleep(20 * ROUND_S)
                client.workers["a"].running.set()
                assert await answer(state) == [continuation(prompt_of(5), 20)]
            assert len(client.streams) == 1

    asyncio.run(main())


def test_a_batch_is_sent_as_it_starts_and_not_at_all_once_abandoned(spec):
    async def main():
        prompts = [prompt_of(3, seed) for seed in range(300)]
        async with gateway(spec) as (dispatcher, client):
            with dispatcher.dispatch(state := new_state(spec, *prompts, max_tokens=2)):
                await state.wait_until_started()
            await until(lambda: not client.sequences("a"))
            assert len(client.streams) <= 64 + 8
            client.workers["a"].running.set()
            with dispatcher.dispatch(state := new_state(spec, *prompts, max_tokens=2)):
                assert await answer(state) == [continuation(prompt, 2) for prompt in prompts]

    asyncio.run(main())
