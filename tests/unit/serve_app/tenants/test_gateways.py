"""What several gateways must agree on: a tenant's limits, and the last good file."""

import asyncio
from contextlib import AsyncExitStack
from unittest.mock import Mock

import pytest

from replica.input_processor import make_request
from replica.protocol.outputs import EngineOutput, EngineUpdate
from replica.text.output_processor import OutputProcessor
from router.view import FleetView
from serve_app.client.request_state import RequestState
from serve_app.http.errors import ApiError
from serve_app.observability.aggregator_client import InProcessAggregator
from serve_app.tenants.directory import TenantDirectory
from serve_app.tenants.ledger import Ledger, UsageReport
from serve_app.tenants.limiter import TenantLimiter
from serve_app.tenants.tenant import Limits, Tenant
from tests.support.engines import prompt_of, spec_of


@pytest.fixture(scope="module")
def new_request(tiny_model):
    spec = spec_of(tiny_model)

    def make(length=100):
        request = make_request(spec, "", prompt_of(length), {})
        return RequestState([OutputProcessor(request, None)], Mock())

    return make


def gateways():
    aggregator = InProcessAggregator()
    return aggregator, [TenantLimiter(name, aggregator) for name in "ab"]


def test_a_burst_over_two_gateways_gets_just_max_concurrent(new_request):
    (aggregator, limiters), tenant = gateways(), Tenant("t", limits=Limits(max_concurrent=3))

    async def burst(stack):
        requests = [(limiter, new_request()) for limiter in limiters * 4]
        entered = (
            stack.enter_async_context(g.admitted(tenant, r, FleetView())) for g, r in requests
        )
        results = await asyncio.gather(*entered, return_exceptions=True)
        assert {r.status for r in results if not isinstance(r, dict)} <= {429}
        return [pair for pair, r in zip(requests, results, strict=True) if isinstance(r, dict)]

    async def run():
        async with AsyncExitStack() as stack:
            (limiter, request), *others = await burst(stack)
            assert len(others) == 2
            await limiter.finish(tenant, request)
            assert len(await burst(stack)) == 1
            aggregator.reachable = False  # each then counts only its own
            assert len(await burst(stack)) == 3

    asyncio.run(run())


def test_only_uncached_and_generated_tokens_count_and_at_every_gateway(new_request):
    (_, (first, second)), tenant = gateways(), Tenant("t", limits=Limits(tokens_per_minute=60))

    async def answer(limiter, cached):
        async with limiter.admitted(tenant, state := new_request(), FleetView()):
            output = EngineOutput("", 0, [5] * 10, (), (), cached, "length")
            state.add(0, EngineUpdate("replica", True, [output], None), 0.0)
            await limiter.finish(tenant, state)

    async def run():
        async with first.admitted(tenant, state := new_request(1000), FleetView()):
            await first.finish(tenant, state)  # it never started
        await answer(first, cached=96)
        await answer(second, cached=96)
        await answer(first, cached=0)
        with pytest.raises(ApiError, match="tokens_per_minute") as refusal:
            await answer(second, cached=96)
        return refusal.value.headers

    headers = asyncio.run(run())
    assert 60 < int(headers["retry-after"]) <= 14 + 14 + 110 - 59
    assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-remaining-tokens"]) == (
        "60",
        "0",
    )


def test_tokens_come_back_at_the_limits_rate_and_a_dead_gateways_requests_lapse():
    now, limits = [0.0], Limits(tokens_per_minute=600, max_concurrent=2)
    ledger = Ledger(lambda: now[0])
    ledger.update(UsageReport("dead", "t", limits, open_requests=2, tokens=700))

    def standing_at(seconds):
        now[0] = seconds
        return ledger.update(UsageReport("live", "t", limits, 0, 0))

    assert standing_at(4) == (limits, 2, 660)
    assert standing_at(10) == (limits, 0, 600)
    assert (standing_at(10).has_room, standing_at(11).has_room) == (False, True)
    assert standing_at(1000).used_tokens == 0
    ledger.update(UsageReport("live", "t", limits, 0, tokens=300))
    assert (
        ledger.update(UsageReport("live", "t", Limits(tokens_per_minute=6), 0, 0)).used_tokens == 3
    )


def test_a_client_that_leaves_while_it_is_admitted_holds_no_place(new_request):
    (_, (first, second)), tenant = gateways(), Tenant("t", limits=Limits(max_concurrent=1))

    async def request(limiter):
        async with limiter.admitted(tenant, state := new_request(), FleetView()):
            await limiter.finish(tenant, state)

    async def run():
        leaving = asyncio.create_task(request(first))
        await asyncio.sleep(0)
        leaving.cancel()
        with pytest.raises(asyncio.CancelledError):
            await leaving
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        await request(second)

    asyncio.run(run())


def test_a_gateway_that_starts_on_a_broken_file_gets_the_last_good_one(tmp_path):
    path, aggregator = tmp_path / "tenants.yaml", InProcessAggregator()
    old, new = (TenantDirectory(str(path), aggregator, lambda _: None) for _ in range(2))

    async def run():
        await new.refresh()
        assert (new.by_key, "cannot read" in new.problem) == (None, True)
        path.write_text(f"- {{name: a, key_sha256: {'ab' * 32}}}")
        await old.refresh()
        path.write_text("- {")
        await asyncio.gather(old.refresh(), new.refresh())

    asyncio.run(run())
    assert [tenant.name for tenant in new.by_key.values()] == ["a"]
    assert (old.by_key, old.problem) == (new.by_key, new.problem)
