"""Tenants, priorities and adapters at one engine, on the fake worker's clock.

A token takes a millisecond, and a step 100 of them.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, cycle
from random import Random

import pytest

from replica.engine.policies.shortest_first import MAX_OVERTAKE_S
from replica.protocol.requests import TenantShare
from tests.support.engines import (
    FakeWorker,
    Harness,
    continuation,
    prompt_of,
    spec_of,
    with_adapters,
)

B = 16


class Tenants(Harness):
    """It keeps each tenant's clients busy, and counts tokens from the outputs alone."""

    def __init__(self, spec):
        super().__init__(spec, FakeWorker(spec))
        self.engine.check = lambda: None  # the state machine's job
        self.seeds, self.rng = count(), Random(0)
        self.open, self.seen = {}, Counter()
        self.prefilled, self.generated = Counter(), Counter()
        self.weights = defaultdict(lambda: 1.0)

    def send(self, tenant, length, max_tokens, priority=0, prefix=(), adapter="", again=None):
        prompt = [*prefix, *prompt_of(length, next(self.seeds))]
        hints = {"tenant": TenantShare(tenant, self.weights[tenant]), "priority": priority}
        name = self.add(prompt, hints=hints, adapter=adapter, max_tokens=max_tokens)
        self.open[name] = tenant, prompt, max_tokens, adapter, again
        return name

    def clients(self, tenant, number, length, max_tokens, adapters=("",), **options):
        adapters = cycle(adapters)

        def send():
            wanted = max(1, round(max_tokens * self.rng.uniform(0.5, 1.5)))
            self.send(tenant, length, wanted, adapter=next(adapters), again=send, **options)

        for _ in range(number):
            send()

    def step(self):
        self.outputs.clear()
        stepped = super().step()
        for (name, _), (output,) in self.outputs.items():
            tenant, prompt, _, _, again = self.open[name]
            self.prefilled[tenant] += 0 if self.seen[name] else len(prompt) - output.cached_tokens
            self.generated[tenant] += len(output.tokens)
            self.seen[name] += len(output.tokens)
            if output.finish and again:
                again()
        return stepped

    def run(self, seconds):
        """Return each tenant's service in that time."""
        self.prefilled, self.generated, end = Counter(), Counter(), self.now + seconds
        while self.now < end:
            assert self.step()
        return self.prefilled + self.generated + self.generated

    def first_token_s(self, tenant, length=20, limit_s=5, **options):
        self.schedule()  # it arrives at the worst time, when the worker has just begun a step
        name, began = self.send(tenant, length, 1, **options), self.now
        while not self.seen[name] and self.now - began < limit_s:
            assert self.step()
        assert self.tokens(name) == continuation(*self.open[name][1:4])
        return self.now - began


@pytest.fixture
def start(tiny_model):
    base = with_adapters(spec_of(tiny_model), *"uvwxyz")

    def start(blocks=4096, fair=True, **settings):
        settings |= {"kv_cache_tokens": blocks * B, "tenants_file": "file" if fair else None}
        settings |= {"speculative_tokens": 0}
        return Tenants(replace(base, settings=replace(base.settings, **settings)))

    return start


FLOODS = {  # the settings, and the flood's clients, prompts and answers
    "prefill": ({}, (300, 60, 1)),
    "slots": ({"max_num_seqs": 8}, (20, 4, 200)),
    "blocks": ({"blocks": 64}, (20, 100, 100)),
    "decodes": ({}, (250, 2, 60)),
}


@pytest.mark.parametrize("held", FLOODS)
def test_a_light_tenant_waits_for_one_step_whatever_a_flood_holds(start, held):
    settings, flood = FLOODS[held]
    h = start(**settings)
    h.clients("flood", *flood)
    h.run(1.5)
    h.now += MAX_OVERTAKE_S
    for _ in range(4):
        assert h.first_token_s("light", 60) <= 0.06 + 0.16
        h.run(0.1)


def test_without_tenants_it_waits_for_the_flood(start):
    h = start(fair=False, max_num_seqs=8)
    h.clients("", 10, 4, 100)
    h.run(0.1)
    assert h.first_token_s("") > 0.3


@pytest.mark.parametrize(
    ("settings", "a", "b"),
    [
        ({}, (8, 40, 1), (40, 40, 1)),
        ({"max_num_seqs": 12}, (14, 2, 20), (30, 2, 20)),
        ({"blocks": 40}, (14, 30, 20), (30, 30, 20)),
        ({}, (90, 2, 20), (160, 2, 20)),  # all run, so only their turns in the steps can differ
        ({}, (12, 24, 1), (160, 2, 20)),
    ],
    ids=["prefill", "slots", "blocks", "decodes", "prefill and decodes"],
)
def test_saturating_tenants_get_their_weights(start, settings, a, b):
    h = start(**settings)
    h.weights["a"] = 3
    h.clients("a", *a)
    h.clients("b", *b)
    h.run(2.5)
    before = h.engine.scheduler.preemptions
    service = h.run(6)
    assert service["a"] / service["b"] == pytest.approx(3, rel=0.1)
    assert h.prefilled.total() + h.generated.total() > 0.9 * 6000, "little is computed twice"
    assert h.engine.scheduler.preemptions - before < h.generated.total() / 50 + 1


def test_weights_hold_from_the_start_where_steps_are_far_from_full(start):
    h = start(max_num_seqs=4, max_step_ms=1e5)
    h.engine.step_cost.observe = lambda *_: None
    h.engine.step_cost.prefill_s_per_token = 1e-5  # as on a GPU, where a second buys much
    h.weights["a"] = 3
    h.clients("a", 8, 2, 10)
    h.clients("b", 8, 2, 10)
    h.run(0.6)
    service = h.run(2)
    assert service["a"] / service["b"] == pytest.approx(3, rel=0.1)


def test_a_cached_prefix_is_not_charged(start):
    h = start()
    h.clients("reuses", 10, 16, 1, prefix=prompt_of(4 * B, 10**6))
    h.clients("other", 10, 80, 1)
    h.run(2.5)
    service = h.run(3)
    assert service["reuses"] == pytest.approx(service["other"], rel=0.1)
    assert h.generated["reuses"] > 4 * h.generated["other"]


def test_idleness_saves_a_second_at_most_and_a_new_weight_holds_at_once(start):
    h = start()
    h.first_token_s("late")
    h.clients("early", 4, 50, 1)
    h.run(4)
    h.clients("late", 4, 50, 1)
    service = h.run(3)
    assert 0 <= service["late"] - service["early"] <= 1200
    h.weights["late"] = 4
    service = h.run(7)
    assert service["late"] / service["early"] == pytest.approx(4, rel=0.2)


def test_a_tenant_with_little_weight_gets_what_is_spare_and_its_streams_never_stop(start):
    h = start()
    h.weights["small"] = 1e-3
    h.clients("small", 4, 50, 1)
    stream = h.send("small", 4, 500)
    assert h.run(2)["small"] > 1900
    h.clients("large", 4, 50, 1)
    before, service = h.seen[stream], h.run(5)
    assert service["small"] < 200
    assert h.seen[stream] >= before + 2


def test_a_newcomer_preempts_up_to_its_share_once(start):
    h = start(max_num_seqs=20)
    h.clients("first", 30, 2, 400)
    h.run(1)
    h.clients("second", 30, 2, 400)
    h.run(1.5)
    held = Counter(s.tenant for s in h.engine.scheduler.running)
    assert 8 <= held["second"] == h.engine.scheduler.preemptions <= 10


def test_blocks_that_a_floods_sequences_share_can_be_taken_too(start):
    h = start(blocks=60)
    for seed in 1, 2, 3:
        h.clients("flood", 2, 1, 50, prefix=prompt_of(16 * B, 10**6 + seed))
    h.run(0.85)
    assert h.first_token_s("light", 10 * B) < 0.25


def test_a_prompt_above_its_tenants_share_of_the_cache_still_starts(start):
    h = start(blocks=40)
    h.clients("flood", 20, 20, 20)
    h.run(1.5)
    assert h.first_token_s("large", 33 * B) < 2


def test_counters_and_reports_stay_small_however_many_tenants_have_come(start):
    h = start()
    h.clients("flood", 4, 50, 1)
    for number in range(100):
        h.send(str(number), 4, 1)
    assert len(h.engine.load().tenants) == 32
    h.run(2)
    assert len(h.engine.scheduler.policy.counters) == 1


@pytest.mark.parametrize("fair", [False, True])
def test_priority_orders_a_queue_of_any_length(start, fair):
    h = start(fair=fair, max_num_seqs=1)
    for _ in range(300):
        h.send("a", 2, 1)
    names = {priority: h.send("a", 50 - 10 * priority, 1, priority) for priority in (1, -1, -2)}
    while not h.seen[names[-1]]:
        h.step()
    assert [name for name, tokens in h.seen.items() if tokens] == [names[-2], names[-1]]


def test_priority_gains_nothing_on_another_tenant(start):
    h = start()
    h.clients("pushy", 4, 50, 1, priority=-100)
    h.clients("other", 4, 50, 1, priority=100)
    service = h.run(3)
    assert service["pushy"] == pytest.approx(service["other"], rel=0.1)


@pytest.mark.parametrize("fair", [False, True])
def test_the_lower_priority_is_preempted_though_it_is_older(start, fair):
    h = start(fair=fair, blocks=8)
    older, _ = h.send("a", 20, 100, priority=1), h.send("a", 20, 100)
    while not h.engine.scheduler.preemptions:
        assert h.step()
    assert [sequence.request.id for sequence in h.engine.scheduler.waiting] == [older]


@pytest.mark.parametrize(("fair", "tenant"), [(False, ""), (True, ""), (True, "other")])
@pytest.mark.parametrize("max_loras", [1, 2])
def test_no_adapter_starves_for_a_slot(start, fair, tenant, max_loras):
    h = start(fair=fair, max_loras=max_loras)
    for adapter in "uv"[:max_loras]:
        h.clients("", 4, 5, 10, adapters=adapter)
    h.run(0.2)
    for adapter in "wxy":
        assert h.first_token_s(tenant, adapter=adapter) < 1


def test_nor_does_one_of_a_tenant_that_is_busy_with_other_requests(start):
    h = start(max_loras=1, max_num_seqs=8)
    h.clients("a", 12, 40, 4, adapters="u")
    h.clients("b", 12, 40, 4)
    h.run(2.5)
    assert h.first_token_s("b", adapter="v", limit_s=20) < MAX_OVERTAKE_S + 3


def test_a_light_tenant_takes_an_adapter_slot_from_one_that_holds_all(start):
    h = start(max_loras=3)
    h.clients("flood", 12, 4, 400, adapters="uvwx")
    h.run(0.2)
    assert h.first_token_s("light", adapter="z") < 0.1
