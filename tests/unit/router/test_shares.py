"""What tenants change in routing and in a gateway's admission, in front of real engines."""

import asyncio
import threading
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import pytest

from replica.input_processor import make_request
from replica.protocol.namespace import CacheNamespace
from replica.protocol.requests import TenantShare
from replica.text.output_processor import OutputProcessor
from router.view import FleetView
from serve_app.client.dispatcher import Dispatcher
from serve_app.client.request_state import RequestState
from serve_app.http.admission import AdmissionController
from serve_app.http.body_threads import BodyThreads
from serve_app.http.errors import ApiError
from tests.support.engines import FakeWorker, Harness, prompt_of, spec_of, with_adapters

FLOOD, LIGHT = TenantShare("flood"), TenantShare("light")


class Fleet:
    def __init__(self, **specs):
        self.replicas = {name: Harness(spec, FakeWorker(spec)) for name, spec in specs.items()}
        self.view, self.seeds = FleetView(), count(1)

    def queue(self, replica, tenant, requests, length, prefix=(), **options):
        for _ in range(requests):
            prompt = [*prefix, *prompt_of(length, next(self.seeds))]
            self.replicas[replica].add(prompt, hints={"tenant": tenant}, max_tokens=2, **options)
        self.report()

    def serve(self, replica, *arguments, **options):
        self.queue(replica, *arguments, **options)
        self.replicas[replica].drain()
        self.report()

    def report(self):
        self.view.update({name: h.engine.stats() for name, h in self.replicas.items()})

    def request(self, tenant, prompt, adapter=""):
        spec, namespace = next(iter(self.replicas.values())).spec, CacheNamespace(adapter=adapter)
        request = make_request(spec, "probe", prompt, {}, namespace=namespace)
        return replace(request, tenant=tenant)

    def ranked(self, *arguments):
        ranked = self.view.choose(self.request(*arguments), {*self.replicas}, "prefix")
        self.view.drop_unaccepted("probe")
        return ranked


@pytest.fixture
def spec(tiny_model):
    return spec_of(tiny_model, kv_cache_tokens=8192, tenants_file="file", max_queued_requests=64)


def changed(spec, **settings):
    return replace(spec, settings=replace(spec.settings, **settings))


@pytest.mark.parametrize(("tenant", "home"), [(LIGHT, "a"), (FLOOD, "b")])
def test_only_its_own_backlog_drives_a_tenant_from_its_prefix(spec, tenant, home):
    fleet, prefix = Fleet(a=spec, b=spec), prompt_of(200)
    fleet.serve("a", tenant, 1, 5, prefix)
    fleet.queue("a", FLOOD, 100, 200)
    assert fleet.ranked(tenant, [*prefix, 5])[0] == home


def test_with_no_prefix_a_light_tenant_goes_where_the_flood_is_not(spec):
    fleet = Fleet(a=spec, b=spec)
    fleet.queue("a", FLOOD, 50, 200)
    assert {fleet.ranked(LIGHT, prompt_of(100, 1000 + n))[0] for n in range(4)} == {"b"}


def test_a_saturating_tenant_claims_its_share_of_anothers_replica(spec):
    fleet, large, prefix = Fleet(a=spec, b=spec), TenantShare("large", 3), prompt_of(200)
    fleet.serve("a", large, 1, 5, prefix)
    fleet.queue("a", large, 100, 20, prefix)
    fleet.queue("b", FLOOD, 200, 20)
    assert fleet.ranked(large, [*prefix, 5])[0] == "b"


@pytest.mark.parametrize(("weight", "target"), [(3, "b"), (1, None)])
def test_a_queued_request_moves_to_a_tenant_that_has_more_than_its_share(spec, weight, target):
    fleet, tenant = Fleet(a=spec, b=spec), TenantShare("queued", weight)
    fleet.queue("a", tenant, 10, 20)
    fleet.queue("b", FLOOD, 200, 20)
    assert fleet.view.idle_replica(fleet.request(tenant, prompt_of(20)), "a", 2.0) == target
    assert fleet.view.idle_replica(fleet.request(FLOOD, prompt_of(20)), "b", 9.0) is None


def test_a_tenant_within_its_share_is_not_held_for_anothers_sessions(spec):
    fleet = Fleet(a=changed(spec, kv_cache_tokens=1024))
    fleet.serve("a", FLOOD, 2, 300, is_agent_turn=True)
    fleet.queue("a", FLOOD, 1, 300, is_agent_turn=True)

    def is_held(tenant, length):
        held = fleet.view.must_hold(fleet.request(tenant, prompt_of(length)), 0.0)
        fleet.view.drop_unaccepted("probe")
        return held

    assert [is_held(FLOOD, 400), is_held(LIGHT, 400), is_held(LIGHT, 600)] == [True, False, True]


def test_an_adapter_goes_where_it_is_loaded_and_never_where_it_is_unknown(spec):
    known = with_adapters(changed(spec, tenants_file=None), "x", "y")
    for home, other in "bc", "cb":
        fleet = Fleet(a=with_adapters(known, "y"), b=known, c=known)
        fleet.serve(home, LIGHT, 1, 20, adapter="x")
        for seed in range(3):
            assert fleet.ranked(LIGHT, prompt_of(50, 1000 + seed), "x") == [home, other]
        fleet.queue(home, LIGHT, 30, 200)
        assert fleet.ranked(LIGHT, prompt_of(50), "x") == [other, home]
        assert fleet.ranked(LIGHT, prompt_of(50), "z") == []


def fill(stack, admission, tenant):
    """Queue a tenant's requests until one is refused. Return their number, and the refusal."""
    for admitted in count():
        try:
            stack.enter_context(admission.queued(tenant))
        except ApiError as refusal:
            return admitted, refusal


def test_a_flood_gets_the_whole_queue_and_the_others_still_get_their_shares(spec):
    admission = AdmissionController(spec.settings, FleetView())
    with ExitStack() as stack:
        admitted, refusal = fill(stack, admission, FLOOD)
        assert (admitted, refusal.status) == (64, 429)
        assert refusal.headers == {
            "retry-after": "1",
            "x-ratelimit-limit-requests": "64",
            "x-ratelimit-remaining-requests": "0",
            "x-ratelimit-reset-requests": "1s",
        }
        assert fill(stack, admission, TenantShare("third", 1 / 3))[0] == 16
        admission.check(LIGHT)
    assert admission.num_queued == 0


def test_the_queue_is_bounded_however_many_tenants_there_are(spec):
    admission = AdmissionController(spec.settings, FleetView())
    with ExitStack() as stack:
        admitted = [fill(stack, admission, TenantShare(str(n), n + 1))[0] for n in range(1000)]
        assert all(admitted[:6])
        assert admission.num_queued == sum(admitted) <= 128


def test_a_backlog_refuses_only_its_owner_at_any_gateway(spec):
    fleet = Fleet(a=spec)
    fleet.queue("a", FLOOD, 40, 200)
    fleet.queue("a", LIGHT, 2, 200)
    admission = AdmissionController(changed(spec, queue_timeout_s=10).settings, fleet.view)
    with ExitStack() as stack:
        admitted, refusal = fill(stack, admission, FLOOD)
        assert admitted == 16
        assert int(refusal.headers["retry-after"]) >= 4
        admission.check(LIGHT)


def test_a_floods_open_choices_leave_another_tenant_its_share(spec):
    admission = AdmissionController(spec.settings, FleetView())
    with ExitStack() as stack:
        stack.enter_context(admission.choices(16384, FLOOD))
        stack.enter_context(admission.choices(128, LIGHT))
        with pytest.raises(ApiError):
            stack.enter_context(admission.choices(2, FLOOD))


def test_refusals_come_late_to_a_tenant_that_retries_at_once(spec):
    clock = Mock(return_value=0.0)
    admission = AdmissionController(spec.settings, FleetView(), clock)
    with ExitStack() as stack:
        assert not any(admission.pause_s(FLOOD) for _ in range(30))
        fill(stack, admission, FLOOD)
        assert [admission.pause_s(FLOOD) for _ in range(30)] == [0] * 20 + [1] * 10
        assert not admission.pause_s(LIGHT)
        clock.return_value = 1.0
        assert not admission.pause_s(FLOOD)


def test_a_floods_bodies_leave_a_thread_to_another_tenant():
    async def test():
        threads, gate = BodyThreads(), threading.Event()
        flood = [threads.run(lambda _: gate.wait(10), b"{}", FLOOD) for _ in range(20)]
        flooding = asyncio.gather(*flood)
        await asyncio.sleep(0)
        await threads.run(lambda _: gate.set(), b"{}", LIGHT)
        return await flooding

    assert asyncio.run(asyncio.wait_for(test(), 9)) == [True] * 20


def test_a_floods_batches_leave_another_tenant_its_part_of_the_window(spec):
    async def test():
        dispatcher = Dispatcher(spec, Mock(), Mock())
        with ExitStack() as stack:
            for tenant in [FLOOD] * 32 + [LIGHT]:
                request = replace(make_request(spec, "", [5], {}), tenant=tenant)
                state = RequestState([OutputProcessor(request, None)] * 40, Mock())
                stack.enter_context(dispatcher.dispatch(state))
            return len(state.first_prompts)

    assert asyncio.run(test()) == 32
