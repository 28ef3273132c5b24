"""Prefixes that clients ask to keep, in an engine with 32 blocks in all."""

from itertools import count

import pytest

from replica.protocol.block_hashes import hash_blocks, root_hash
from tests.support.engines import FakeWorker, Harness, prompt_of, spec_of

MINUTES, HOUR, DAY = 300, 3600, 86400


class Cache(Harness):
    def __init__(self, spec, host_blocks):
        super().__init__(spec, FakeWorker(spec, host_blocks=host_blocks))
        self.seeds = count(1000)

    def send(self, seed, *retention, blocks=4):
        """Return the blocks that it reused."""
        name = self.add(prompt_of(16 * blocks + 1, seed), retention, max_tokens=1)
        self.drain()
        return self.cached(name) // 16

    def flood(self, *retention):
        """A minute later. `reuse` keeps what came just before a flood, to learn if it returns."""
        self.now += 60
        for _ in range(24):
            self.send(next(self.seeds), *retention)


@pytest.fixture(params=[("lru", 0), ("reuse", 0), ("reuse", 2), ("lru", 20)], ids=str)
def cache(request, tiny_model):
    policy, host = request.param
    return Cache(
        spec_of(tiny_model, kv_cache_tokens=16 * (32 - host), eviction_policy=policy), host
    )


def test_each_part_of_a_prefix_outlasts_floods_for_its_own_time(cache):
    cache.send(1, (20, HOUR), (48, MINUTES))
    cache.send(2)
    assert cache.engine.stats().load.retained_blocks == 3
    cache.flood()
    assert (cache.send(1), cache.send(2)) == (3, 0)
    cache.now += MINUTES
    cache.flood()
    assert cache.send(1) == 2
    cache.now += HOUR
    assert cache.engine.stats().load.retained_blocks == 0
    cache.flood()
    assert cache.send(1) == 0


def test_any_reuse_renews_it_and_a_shorter_mark_does_not_cut_it(cache):
    cache.send(1, (64, HOUR))
    for retention in [], [(64, MINUTES)], []:
        cache.now += HOUR - 100
        cache.flood()
        assert cache.send(1, *retention) == 4


def test_old_marks_that_fill_the_share_give_way_to_a_fresh_one(cache):
    cache.flood((64, DAY))
    cache.send(1, (64, MINUTES))
    cache.flood()
    assert cache.engine.load().retained_blocks <= 16
    assert cache.send(1) == 4
    cache.now += 60
    for expected in 0, 4:  # and the other half serves requests without marks
        assert [cache.send(seed) for seed in (2, 3)] == [expected] * 2


def test_a_request_that_needs_every_block_runs_at_once(cache):
    cache.send(1, (64, DAY))
    name = cache.add(prompt_of(16 * cache.engine.block_pool.total - 1, 2), max_tokens=1)
    cache.schedule()
    assert cache.engine.has_started(name)
    cache.drain()
    assert cache.engine.counters().preemptions == 0


def test_pinned_blocks_outlast_retained_ones(tiny_model):
    cache = Cache(spec_of(tiny_model, kv_cache_tokens=512), 0)
    root = root_hash(cache.spec.fingerprint, "")
    cache.engine.block_pool.pinned.update(hash_blocks(root, prompt_of(64, 1), 16))
    cache.send(1)
    cache.send(2, (64, DAY))
    cache.send(3, blocks=27)
    assert (cache.send(1), cache.send(2)) == (4, 0)
