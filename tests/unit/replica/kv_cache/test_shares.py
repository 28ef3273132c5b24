"""Tenants in one cache: what they share, and that none can flush another's."""

from dataclasses import replace
from itertools import count

import pytest

from replica.kv_cache.warm_prompts import pin_warm_prompts
from replica.protocol.namespace import CacheNamespace
from replica.protocol.requests import TenantShare
from tests.support.engines import FakeWorker, Harness, prompt_of, spec_of
from tests.support.families import save_family

KINDS = {
    "full": {},
    "host": {"host_blocks": 24},
    "window": {"window": 32},
    "state": {"state_blocks": 2},
    "state and host": {"state_blocks": 2, "host_blocks": 24},
}


class Cache(Harness):
    """It has 64 blocks for tokens."""

    def __init__(self, model, kind="full", shared=True, warm=(), **settings):
        tokens = 16 * (64 - KINDS[kind].get("host_blocks", 0))
        tenants_file = "tenants.yaml" if shared else None
        spec = spec_of(model, kv_cache_tokens=tokens, tenants_file=tenants_file, **settings)
        spec = replace(spec, warm_prompts=warm)
        super().__init__(spec, FakeWorker(spec, **KINDS[kind]))
        self.seeds = count(1000)
        for request in pin_warm_prompts(spec, self.engine.block_pool):
            self.engine.add_request(request)
        self.drain()

    def submit(self, tenant, prompt, retention=(), weight=1.0, group=None, max_tokens=1):
        namespace = CacheNamespace(group=tenant if group is None else group)
        hints = {"tenant": TenantShare(tenant, weight), "namespace": namespace, "hashes": []}
        return self.add(prompt, retention, hints=hints, max_tokens=max_tokens)

    def send(self, tenant, seed, blocks=8, **options):
        """Return the blocks that it reused."""
        return self.reused(tenant, prompt_of(16 * blocks + 1, seed), **options)

    def reused(self, tenant, prompt, **options):
        name = self.submit(tenant, prompt, **options)
        self.drain()
        return self.cached(name) // 16

    def flood(self, tenant, at_once=1, **options):
        """Each prompt comes twice, which makes it look better than any that came once."""
        self.now += 60
        for _ in range(max(1, 16 // at_once)):
            prompts = [prompt_of(16 * 6 + 1, next(self.seeds)) for _ in range(at_once)]
            for _ in range(2):
                for prompt in prompts:
                    self.submit(tenant, prompt, **options)
                self.drain()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("at_once", "shared"), [(1, True), (16, True), (16, False)])
def test_a_flood_flushes_a_light_tenant_only_without_shares(tiny_model, kind, at_once, shared):
    cache = Cache(tiny_model, kind, shared, eviction_policy="lru")
    cache.send("light", 1)
    cache.flood("flood", at_once)
    assert cache.send("light", 1) == (8 if shared else 0)


@pytest.mark.parametrize("kind", KINDS)
def test_nor_does_one_that_asks_to_be_retained(tiny_model, kind):
    cache = Cache(tiny_model, kind)
    cache.send("light", 1)
    cache.flood("flood", 16, retention=[(96, 3600)])
    assert cache.send("light", 1) == 8


def test_nor_do_long_answers(tiny_model):
    cache = Cache(tiny_model)
    cache.send("light", 1, blocks=24)
    for seed in range(4):
        cache.submit("flood", prompt_of(5, seed), max_tokens=16 * 14)
    cache.drain()
    assert cache.send("light", 1, blocks=24) == 24


def test_a_tenant_has_all_that_others_leave_and_at_least_its_weights_part(tiny_model):
    cache = Cache(tiny_model, eviction_policy="lru")
    assert [cache.send("heavy", 1, blocks=60, weight=3) for _ in range(2)] == [0, 60]
    cache.flood("flood")
    assert 46 <= cache.send("heavy", 1, blocks=60, weight=3) <= 49


def test_a_request_that_is_longer_than_its_share_runs(tiny_model):
    cache = Cache(tiny_model)
    cache.send("light", 1, blocks=30)
    assert [cache.send("other", 2, blocks=60) for _ in range(2)] == [0, 60]


def test_a_share_lapses_after_an_hour_but_not_what_was_retained(tiny_model):
    cache = Cache(tiny_model)
    cache.send("idle", 1)
    cache.send("idle", 2, retention=[(128, 86400)])
    cache.now += 3600
    cache.flood("flood")
    assert (cache.send("idle", 2), cache.send("idle", 1)) == (8, 0)


def test_only_a_group_shares_its_prompts_and_all_share_a_warm_one(tiny_model):
    warm = prompt_of(16 * 4 + 5, seed=7)
    cache, prompt = Cache(tiny_model, warm=(tuple(warm),)), warm + prompt_of(16 * 4)
    groups = "a", "a", "b", "", "ab"
    assert [cache.reused("t", prompt, group=group) for group in groups] == [4, 8, 4, 4, 4]
    assert cache.reused("another", prompt, group="ab") == 8
    cache.flood("flood", at_once=16)
    assert cache.reused("new", prompt) == 4


def test_pins_count_against_no_share(tiny_model):
    cache = Cache(tiny_model, warm=(tuple(prompt_of(16 * 28, seed=7)),))
    cache.send("", 1)
    cache.flood("flood")
    assert cache.send("", 1) == 8


def test_a_hybrids_snapshots_do_not_tell_where_another_left_a_warm_prompt(tmp_path):
    model, warm = save_family(tmp_path, "qwen3_5_text"), prompt_of(16 * 20, seed=7)

    def probe(after_another):
        cache = Cache(model, "state", warm=(tuple(warm),))
        for seed in range(2 * after_another):
            cache.reused("a", warm[:160] + prompt_of(40, seed))
        return cache.reused("b", warm[:160] + prompt_of(40, 9)), cache.reused("c", [*warm, 5])

    assert probe(after_another=True) == probe(after_another=False) == (0, 20)
