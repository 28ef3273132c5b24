"""Copies between engines that serve on one event loop, each with real KV."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import pytest

from replica.async_engine import AsyncEngine
from replica.executor.process import WorkerProcess
from replica.input_processor import make_request
from replica.kv_cache import peer_connector
from replica.protocol import steps
from replica.protocol.requests import PrefixHolder
from replica.worker.model_runner import ModelRunner
from router.view import FleetView
from tests.support.engines import prompt_of, spec_of


class LocalWorker:
    """A worker in this process. `fleet` reports it as slow enough for a copy to pay."""

    pid = 0

    def __init__(self, spec):
        self._worker, self._steps = ModelRunner(spec), asyncio.Queue()
        self.info = self._worker.info
        self.send, self.close = self._steps.put_nowait, lambda: None

    async def receive(self):
        await asyncio.sleep(0)
        return self._worker.execute(steps.decode_step(steps.encode(await self._steps.get())))


@asynccontextmanager
async def fleet(*specs, start=None):
    peers, async_engines = {}, []
    async with AsyncExitStack() as stack:
        for name, spec in zip("abc", specs, strict=False):
            worker = await start(spec) if start else LocalWorker(spec)
            worker.info = worker.info._replace(prefill_s_per_token=2e-3)
            async_engines.append(async_engine := AsyncEngine(name, spec, worker, peers.__getitem__))
            async_engine.core.step_cost.observe = lambda *_: None
            peers[name] = async_engine.peer_connector
            stack.push_async_callback(async_engine.close)
        yield peers, *async_engines
        for async_engine in async_engines:
            async_engine.core.check()
            assert not async_engine.core.kv_cache_manager.pending_blocks


async def ask(async_engine, prompt, holder=None, name="q"):
    options = {"seed": 1, "ignore_eos": True, "logprobs": 2, "max_tokens": 6}
    request = replace(make_request(async_engine._spec, name, prompt, options), holder=holder)
    outputs = [
        output async for update in async_engine.generate(request) for output in update.outputs
    ]
    return outputs[0].cached_tokens, [entry for output in outputs for entry in output.logprobs]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(peer_connector, "_CHUNK_BYTES", 40_000)
    monkeypatch.setattr(peer_connector, "_GRACE_S", 0.5)


@pytest.fixture
def spec(tiny_model):
    return spec_of(tiny_model, kv_cache_tokens=1024, host_cache_gb=0.01, max_replicas=3)


PROMPT, AT_A = prompt_of(410), PrefixHolder("a", 25)


def test_a_copy_from_both_tiers_is_bit_identical_and_is_made_once(spec):
    async def main():
        async with fleet(spec, spec) as (_, a, b):
            _, expected = await ask(a, PROMPT)
            for _ in range(9):
                a.core.block_pool.evict()
            answers = await asyncio.gather(*(ask(b, PROMPT, AT_A, name) for name in "xyz"))
            assert answers == [(400, expected)] * 3
            assert b.core.counters().copied_blocks == 25

    asyncio.run(main())


@pytest.mark.slow
def test_a_copy_between_replicas_of_two_ranks(tiny_model):
    spec = spec_of(tiny_model, kv_cache_tokens=1024, tensor_parallel_size=2, block_size=32)

    async def main():
        async with fleet(spec, spec, start=WorkerProcess.start) as (_, a, b):
            _, expected = await ask(a, PROMPT)
            assert await ask(b, PROMPT, PrefixHolder("a", 12)) == (384, expected)

    asyncio.run(main())


@pytest.mark.parametrize("fault", ["hangs", "dies", "garbles", "forgets", "differs"])
def test_what_a_bad_peer_does_not_give_is_computed(spec, fault):
    async def main():
        other = replace(spec, fingerprint="another") if fault == "differs" else spec
        async with fleet(other, spec) as (peers, a, b):
            _, expected = await ask(a, PROMPT)
            read, calls = a.peer_connector.read, []

            async def faulty(fingerprint, hashes):
                calls.append(hashes)
                data = (
                    await read(fingerprint, hashes) if len(calls) == 1 or fault != "dies" else None
                )
                if hashes is calls[0] or fault == "differs":
                    return data
                if fault == "hangs":
                    await asyncio.sleep(60)
                if fault == "dies":
                    raise ConnectionError
                return data[:-1] if fault == "garbles" else b""

            peers["a"].read = faulty
            answer = await ask(b, PROMPT, AT_A)
            assert answer == (0 if fault == "differs" else 16 * len(calls[0]), expected)
            assert len(calls[0]) < 25

    asyncio.run(main())


def test_a_peer_that_sent_nothing_is_backed_off(spec):
    async def main():
        async with fleet(spec, spec) as (peers, _, b):
            asked = []
            peers["a"].read = lambda *_: asked.append(1) or asyncio.sleep(60)
            await ask(b, PROMPT, AT_A)
            calls = len(asked)
            await ask(b, prompt_of(410, 1), AT_A)
            assert len(asked) == calls > 0

    asyncio.run(main())


def test_a_short_prefix_is_cheaper_to_compute(spec):
    async def main():
        async with fleet(spec, spec) as (_, a, b):
            await ask(a, PROMPT)
            assert (await ask(b, PROMPT[:40], PrefixHolder("a", 2)))[0] == 0

    asyncio.run(main())


async def tenants(async_engine, uses):
    for seed, count in uses.items():
        for question in range(count):
            await ask(async_engine, prompt_of(200, seed) + prompt_of(20, 100 + question))


async def cached(async_engine, *seeds):
    return [(await ask(async_engine, [*prompt_of(200, seed), 9]))[0] for seed in seeds]


def test_a_new_replica_takes_each_peers_most_used_prefixes(spec):
    async def main():
        async with fleet(spec, spec, spec) as (_, a, b, c):
            await tenants(a, {1: 2, 2: 6, 3: 1})
            await tenants(b, {4: 5, 5: 2})
            await c.peer_connector.warm_up([a.peer_connector, b.peer_connector], 30)
            assert await cached(c, 2, 4, 1, 3) == [192, 192, 0, 0]  # in half of its 1,024 tokens

    asyncio.run(main())


def test_a_warm_up_ends_at_its_time_limit(spec):
    async def main():
        async with fleet(spec, spec) as (_, a, b):
            await tenants(a, {1: 2})
            a.peer_connector.read = lambda *_: asyncio.sleep(600)
            await b.peer_connector.warm_up([a.peer_connector], 0.1)
            assert await cached(b, 1) == [0]

    asyncio.run(main())


def test_a_leaving_replica_hands_over_what_only_it_holds(spec):
    async def main():
        async with fleet(spec, spec, spec) as (_, a, b, c):
            await tenants(a, {1: 3, 2: 3, 3: 3, 4: 1})
            await tenants(c, {3: 1})
            view = FleetView()
            view.update({"b": b.core.stats(), "c": c.core.stats()})
            await a.peer_connector.hand_over(
                {"b": b.peer_connector, "c": c.peer_connector}, view.cached_blocks_by_replica, 30
            )
            assert [target.core.counters().copied_blocks for target in (b, c)] == [12, 12]
            assert sorted(await cached(b, 1, 2) + await cached(c, 1, 2)) == [0, 0, 192, 192]

    asyncio.run(main())
