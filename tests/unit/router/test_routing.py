"""The ranking and the view, in front of real engines whose reports arrive late."""

import asyncio
from collections import Counter
from dataclasses import replace
from itertools import count, pairwise
from unittest.mock import MagicMock, Mock

import pytest

from replica.input_processor import make_request
from replica.protocol.block_hashes import is_summary_depth
from router.ranking import Affinity, Candidate, RoutingRequest, rank
from router.view import FleetView
from tests.support.engines import FakeWorker, Harness, prompt_of, spec_of


class Fleet:
    def __init__(self, spec, size, policy="prefix"):
        self.spec, self.policy, self.names = spec, policy, count()
        self.replicas = {f"r{n}": Harness(spec, FakeWorker(spec)) for n in range(size)}
        self.view = FleetView(self.tick)
        self.now, self.decisions = 0.0, []
        self.report()

    def tick(self):
        self.now += 1e-3
        return self.now

    def stats(self):
        return {name: harness.engine.stats() for name, harness in self.replicas.items()}

    def report(self):
        self.view.update(self.stats())

    def request(self, prompt, max_tokens=8, session=b""):
        options = {"max_tokens": max_tokens}
        request = make_request(self.spec, f"q{next(self.names)}", prompt, options)
        return replace(request, session=session)

    def choose(self, request):
        return self.view.choose(request, set(self.replicas), self.policy)[0]

    def send(self, prompt, wait=True, **options):
        request = self.request(prompt, **options)
        name = self.choose(request)
        harness = self.replicas[name]
        harness.now = self.now
        harness.engine.add_request(request)
        self.decisions.append(self.view.record_acceptance(request.id, name, harness.engine.load()))
        if wait:
            harness.drain()
            self.view.observe(name, harness.engine.load())
        return name


@pytest.fixture
def spec(tiny_model):
    return spec_of(tiny_model, kv_cache_tokens=32768)


@pytest.mark.parametrize("reports", [True, False], ids=["fresh reports", "no reports"])
@pytest.mark.parametrize("length", [70, 400])
def test_tenants_that_share_a_template_spread_evenly_and_stay(spec, length, reports):
    fleet, homes = Fleet(spec, 4), {}
    for turn in range(3):
        for tenant in range(1, 13):
            prompt = prompt_of(32) + prompt_of(length, tenant) + prompt_of(10, 100 * tenant + turn)
            name = fleet.send(prompt)
            assert homes.setdefault(tenant, name) == name
            if reports:
                fleet.report()
    assert set(Counter(homes.values()).values()) == {3}


def test_a_burst_of_new_tenants_spreads_before_any_replica_has_answered(spec):
    fleet, homes = Fleet(spec, 2), {}
    for turn in range(4):
        for tenant in range(1, 7):
            name = fleet.choose(fleet.request(prompt_of(400, tenant) + prompt_of(10, turn)))
            assert homes.setdefault(tenant, name) == name
    assert set(Counter(homes.values()).values()) == {3}


@pytest.mark.parametrize("history", [[900], [100] * 40], ids=["uneven", "full"])
def test_new_prefixes_spread_whatever_the_replicas_already_hold(tiny_model, history):
    fleet = Fleet(spec_of(tiny_model, kv_cache_tokens=32768 if len(history) == 1 else 1024), 2)
    for seed, length in enumerate(history, 100):
        fleet.send(prompt_of(length, seed))
        fleet.report()
    homes = []
    for tenant in range(6):
        homes.append(fleet.send(prompt_of(100, tenant)))
        fleet.report()
    assert set(Counter(homes).values()) == {3}


def test_a_hot_prefix_spills_over_once_waiting_costs_more_than_recomputing(spec):
    fleet, prefix = Fleet(spec, 2), prompt_of(600)
    home = fleet.send(prefix)
    names = [fleet.send(prefix + prompt_of(30, n), wait=False) for n in range(1, 81)]
    assert names[:10] == [home] * 10
    assert min(Counter(names).values()) > 10
    assert fleet.decisions[:2] == ["new", "prefix"]
    assert fleet.decisions.count("load") == 1  # from then on both hold the prefix


def test_a_second_gateway_finds_a_tenant_that_is_still_waiting(spec):
    fleet = Fleet(spec, 4)
    for tenant in range(8):
        home, other = fleet.send(prompt_of(300, tenant), wait=False), FleetView()
        other.update(fleet.stats())
        assert (
            other.choose(fleet.request(prompt_of(310, tenant)), {*fleet.replicas}, "prefix")[0]
            == home
        )


def test_an_evicted_prefix_no_longer_draws_its_tenant(spec):
    fleet = Fleet(spec, 2)
    home = fleet.send(prompt_of(400))
    while fleet.replicas[home].engine.block_pool.cached:
        fleet.replicas[home].engine.block_pool.evict()
    fleet.report()
    assert fleet.send(prompt_of(400)) != home


def test_a_withdrawn_assignment_stops_counting(spec):
    fleet = Fleet(spec, 2)
    home, large = fleet.send(prompt_of(100)), fleet.request(prompt_of(400))
    fleet.view.choose(large, {home}, "prefix")
    probe = fleet.request([*prompt_of(100), 9])
    assert fleet.choose(probe) != home
    fleet.view.drop_unaccepted(large.id)
    assert fleet.choose(probe) == home


def test_only_replicas_with_the_requests_tokenizer_are_ranked(spec):
    fleet = Fleet(spec, 2)
    stats = fleet.stats()
    fleet.view.update(stats | {"r0": stats["r0"]._replace(tokenizer_fingerprint="older")})
    assert fleet.view.choose(fleet.request([5]), {"r0", "r1"}, "prefix") == ["r1"]
    assert fleet.view.choose(fleet.request([5]), {"r0", "new"}, "prefix") == []


def test_two_gateways_take_turns_with_each_other_at_new_prefixes(spec):
    fleet = Fleet(spec, 2)
    views, homes = [fleet.view, FleetView(fleet.tick)], []
    for tenant in range(8):
        fleet.view = views[tenant // 3 % 2]
        fleet.report()
        homes.append(fleet.send(prompt_of(200, tenant)))
    assert all(a != b for a, b in pairwise(homes))


def test_a_waiting_request_moves_to_an_idle_replica_once_that_is_cheaper(spec):
    fleet = Fleet(spec, 2)
    request = fleet.request(prompt_of(900))  # 0.9 s of prefill, which counts twice
    assert fleet.view.idle_replica(request, "r0", 1.5) is None
    assert fleet.view.idle_replica(request, "r0", 2.0) == "r1"
    assert fleet.view.idle_replica(request, "r0", 2.0) is None  # one at a time
    assert fleet.view.choose(request, {"r0", "r1"}, "prefix", prefer="r1")[0] == "r1"


def test_a_restarted_controller_that_has_no_stats_yet_hides_no_replica(spec):
    fleet = Fleet(spec, 2)
    fleet.view.update({"r0": None, "new": None})
    assert list(fleet.view.snapshot()) == ["r0"]


def test_round_robin_takes_turns(spec):
    fleet = Fleet(spec, 3, "round_robin")
    assert [fleet.send(prompt_of(200)) for _ in range(6)] == ["r0", "r1", "r2"] * 2


def test_the_holder_is_named_and_a_tier_is_known(tiny_model):
    spec = spec_of(tiny_model, kv_cache_tokens=1024, max_replicas=3)
    fleet, prompt = Fleet(spec, 3), prompt_of(500)
    fleet.replicas["r1"] = Harness(spec, FakeWorker(spec, host_blocks=64))
    for name, length in ("r0", 200), ("r1", 500), ("r2", 500):
        fleet.replicas[name].add(prompt[:length], max_tokens=1)
        fleet.replicas[name].drain()
    for _ in range(20):
        fleet.replicas["r1"].engine.block_pool.evict()
    fleet.report()
    request = fleet.request(prompt)
    found = [(c.hit, c.on_host) for c in fleet.view._candidates(request)]
    assert found == [(192, 0), (496, 320), (496, 0)]
    stats = fleet.stats()
    fleet.view.update(stats | {"r2": stats["r2"]._replace(fingerprint="older")})
    assert fleet.view.holder(request) == ("r1", 31)


def test_a_busy_holders_prefix_is_copied_sooner_than_it_would_be_recomputed():
    busy, idle = (
        replace(IDLE, hit=4000, pending_prefill_work=5000),
        replace(IDLE, id="b", copy_s_per_token=1e-5),
    )
    assert rank(RoutingRequest(4100, 16, 0), [busy, idle])[0].id == "a"
    assert rank(RoutingRequest(4100, 16, 0, peer_hit=4000), [busy, idle])[0].id == "b"
    assert (
        rank(
            RoutingRequest(4100, 16, 0, peer_hit=4000),
            [replace(busy, pending_prefill_work=500), idle],
        )[0].id
        == "a"
    )


@pytest.mark.parametrize("hit", [48, 192, 320, 4000])
@pytest.mark.parametrize("prefill_s_per_token", [1e-3, 4e-3, 2e-2])
def test_a_next_turn_stays_on_its_idle_replica_however_cheap_a_copy_is(hit, prefill_s_per_token):
    other = replace(IDLE, prefill_s_per_token=prefill_s_per_token, copy_s_per_token=1e-5)
    home = replace(other, id="home", hit=hit, stored_tokens=hit, last_new_prefix_at=1.0)
    ranked = rank(RoutingRequest(hit + 67, 16, 0, peer_hit=hit), [other, home])
    assert [replica.id for replica in ranked] == ["home", "a"]


def test_a_stream_that_the_gateway_has_ended_stops_counting_at_once(spec):
    fleet = Fleet(spec, 2)
    home = fleet.send(prompt_of(64), wait=False, max_tokens=100)
    for _ in range(3):
        fleet.replicas[home].step()
    fleet.report()
    next_turn = fleet.request(prompt_of(1000))

    def cheapest():
        estimates, _ = fleet.view.dry_run(next_turn, "prefix", copies=False)
        return min(estimates, key=lambda estimate: estimate.cost_s).id

    assert cheapest() != home
    fleet.view.record_abort(home, 1)
    fleet.report()  # with nothing new
    assert cheapest() == home


def test_streams_that_are_far_ahead_of_their_readers_count_for_less(spec):
    slow, fast = (
        Harness(spec, FakeWorker(spec, prefill_s_per_token=seconds)) for seconds in (0.06, 1e-3)
    )
    for harness in slow, fast:
        name = harness.add(prompt_of(9), max_tokens=900)
        while len(harness.tokens(name)) < 300:
            harness.step()
    assert slow.engine.load().streams_ahead == 0
    assert fast.engine.load().streams_ahead > 0.9


IDLE = Candidate(
    id="a",
    hit=0,
    pending_prefill_work=0,
    streams=0,
    stored_tokens=0,
    capacity=100_000,
    hardware="fast",
    prefill_s_per_token=1e-3,
    last_new_prefix_at=0.0,
)


@pytest.mark.parametrize(
    "worse",
    [
        {"pending_prefill_work": 500},
        {"streams": 3},
        {"stored_tokens": 100_000},
        {"free_tokens": 0},
        {"hardware": "slow", "prefill_s_per_token": 1e-2},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_cost_counts(worse):
    others = [replace(IDLE, id=name, last_new_prefix_at=1.0) for name in "bc"]
    assert rank(RoutingRequest(1000, 16, 0), [IDLE, *others])[0].id == "a"
    assert rank(RoutingRequest(1000, 16, 0), [replace(IDLE, **worse), *others])[-1].id == "a"


def test_one_slow_measurement_does_not_starve_a_replica():
    fleet = [replace(IDLE, prefill_s_per_token=1e-2), replace(IDLE, id="b", last_new_prefix_at=1.0)]
    assert rank(RoutingRequest(1000, 16, 0), fleet)[0].id == "a"


def test_exact_ties_go_by_rendezvous_hash():
    fleet = [replace(IDLE, id=name) for name in "abcd"]
    firsts = [rank(RoutingRequest(1000, 16, key), fleet)[0].id for key in range(400)]
    assert firsts == [rank(RoutingRequest(1000, 16, key), fleet[::-1])[0].id for key in range(400)]
    assert min(Counter(firsts).values()) > 70


def test_sparse_summary_keys_miss_little_of_a_prefix():
    depths = [depth for depth in range(1, 8193) if is_summary_depth(depth)]
    assert len(depths) < 200
    assert all(b - a <= max(1, a / 16) for a, b in pairwise(depths))


def test_two_deployments_in_one_process_keep_their_own_views(tiny_model):
    from ray.serve._private.common import DeploymentHandleSource, DeploymentID, ReplicaID

    from router.adapter import PrefixRouter, view_of

    stats = Fleet(spec_of(tiny_model, kv_cache_tokens=1024), 1).stats()["r0"]
    deployments = [DeploymentID("Engine", app) for app in ("one", "two")]

    async def main():
        for deployment in deployments:
            replica_id = ReplicaID(deployment.app_name, deployment)
            replica = MagicMock(replica_id=replica_id, routing_stats={"stats": stats})
            PrefixRouter(deployment, DeploymentHandleSource.REPLICA).update_replicas([replica])

    asyncio.run(main())
    assert [view_of(Mock(deployment_id=d)).names() for d in deployments] == [{"one"}, {"two"}]


@pytest.mark.parametrize("keyed", [True, False])
def test_a_session_finds_its_replica_at_a_gateway_that_has_had_no_report_of_it(spec, keyed):
    fleet, homes, found = Fleet(spec, 4), [], []
    stale = fleet.stats()
    for number in range(16):
        session, prompt, other = bytes([number]) * keyed, prompt_of(100, number), FleetView()
        homes.append(fleet.send(prompt, session=session))
        other.update(stale)
        turn = fleet.request(prompt + prompt_of(40), session=session)
        found.append(other.choose(turn, set(fleet.replicas), "prefix")[0])
    assert (found == homes) == keyed
    assert len(set(homes)) == 4


@pytest.mark.parametrize("keyed", [True, False])
def test_a_session_stays_where_summaries_cannot_tell_its_turns_from_a_shared_prompt(spec, keyed):
    fleet, system, moves = Fleet(spec, 3), prompt_of(896), 0
    for harness in fleet.replicas.values():
        harness.add(system, max_tokens=1)
        harness.drain()
    for number in range(4):
        names = set()
        for length in 20, 36, 52:  # at this depth a summary lists every 32nd token
            fleet.report()
            prompt = system + prompt_of(52, number + 1)[:length]
            names.add(fleet.send(prompt, session=bytes([number]) * keyed))
        moves += len(names) - 1
    assert (moves == 0) == keyed


def test_a_session_yields_to_a_longer_hit_and_to_load():
    def first(**home):
        fields = {"hit": 90_000, "pending_prefill_work": 0, "streams": 0, "stored_tokens": 0}
        fields |= {"capacity": 10**6, "hardware": "", "prefill_s_per_token": 1e-4}
        other = Candidate("other", **fields, last_new_prefix_at=0)
        candidates = [replace(other, id="home", last_new_prefix_at=1, **home), other]
        request = RoutingRequest(90_100, 8, 0, affinity=Affinity(b"key", "home"))
        return rank(request, candidates)[0].id

    assert first() == first(streams=1) == "home"
    assert first(hit=89_000) == first(streams=8) == first(pending_prefill_work=30_000) == "other"


def test_one_key_for_all_traffic_makes_no_hot_spot(spec):
    fleet, homes = Fleet(spec, 4), {}
    for turn in range(2):
        for tenant in range(1, 13):
            prompt = prompt_of(32) + prompt_of(100, tenant) + prompt_of(10, turn)
            name = fleet.send(prompt, session=b"the application")
            assert homes.setdefault(tenant, name) == name
            fleet.report()
    assert set(Counter(homes.values()).values()) == {3}
    burst = [fleet.choose(fleet.request(prompt_of(20), session=b"one")) for _ in range(40)]
    assert max(Counter(burst).values()) <= 13
