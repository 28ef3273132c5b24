"""The scheduler and cache, on a worker that checks every read of the cache."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from replica.engine.policies.shortest_first import MAX_OVERTAKE_S
from replica.engine.step_cost import StepCostModel
from replica.errors import RequestError
from replica.input_processor import make_request
from replica.kv_cache.block_pool import BlockPool
from replica.kv_cache.eviction import LeastRecentlyUsed
from replica.protocol.steps import decode_step
from tests.support.engines import FakeWorker, Harness, continuation, prompt_of, spec_of

B = 16


@pytest.fixture
def start(tiny_model):
    def start(blocks=256, **settings):
        spec = spec_of(tiny_model, kv_cache_tokens=blocks * B, **settings)
        return Harness(spec, FakeWorker(spec))

    return start


def max_repeats(harness):
    return max(Counter(harness.worker.computed).values())


def test_simultaneous_requests_compute_and_store_an_unseen_prefix_once(start):
    h, prefix = start(), prompt_of(20 * B)
    names = [h.add(prefix + prompt_of(5, seed), max_tokens=4) for seed in range(1, 9)]
    assert h.engine.load().pending_prefill_tokens == len(prefix) + 8 * 5
    peak = 0
    while h.step():
        peak = max(peak, h.engine.load().used_blocks)
    assert max_repeats(h) == 1
    assert peak <= 20 + 8
    assert h.engine.load().cached_blocks == 20
    assert [h.cached(name) for name in names] == [0] + [len(prefix)] * 7


def test_a_waiter_takes_over_when_the_one_computing_its_prefix_leaves(start):
    h, prefix = start(max_num_batched_tokens=2 * B), prompt_of(20 * B)
    first, second = (h.add([*prefix, token], max_tokens=3) for token in (5, 6))
    h.step(), h.step()
    h.engine.abort_request(first)
    h.drain()
    assert h.tokens(second) == continuation([*prefix, 6], 3)
    assert h.cached(second) == 4 * B


def test_a_large_request_starts_within_the_bound_amid_an_endless_cached_stream(start):
    h, prefix = start(blocks=60), prompt_of(10 * B)
    arrivals = {}

    def keep_busy():
        load = h.engine.load()
        for _ in range(6 - load.running - load.waiting):
            seed = len(arrivals) + 1
            arrivals[h.add(prefix + prompt_of(4, seed), max_tokens=20 + seed % 7)] = h.now
        h.step()

    for _ in range(50):
        keep_busy()
    large, arrived = h.add(prompt_of(55 * B, seed=-1), max_tokens=1), h.now  # needs A's blocks too
    while (large, 0) not in h.finished:
        keep_busy()
        # The bound, then the running answers' last tokens, then its own prefill.
        assert h.now < arrived + MAX_OVERTAKE_S + 6 * 27 * 1e-3 + 55 * B * 1e-3
    passed = [arrivals[name] - arrived for name, _ in h.outputs if arrivals.get(name, 0) > arrived]
    assert passed, "short requests should go first for a while"
    assert max(passed) <= MAX_OVERTAKE_S


def test_preempted_sequences_recompute_an_evicted_prefix_once_and_cache_it_again(start):
    h, prefix = start(blocks=30), prompt_of(8 * B, seed=1)
    h.add(prompt_of(14 * B), max_tokens=16 * B)  # the oldest grows until it has every block
    prompts = [prefix + prompt_of(3, seed) for seed in (2, 3, 4)]
    names = [h.add(prompt, max_tokens=6 * B) for prompt in prompts]
    hashes = make_request(h.spec, "", prefix, {}).hashes
    while ("0", 0) not in h.finished:
        h.step()
    assert h.engine.block_pool.match(hashes) == 0
    assert [len(h.tokens(name)) > 0 and (name, 0) not in h.finished for name in names] == [True] * 3

    h.worker.computed.clear()
    while len(h.engine.scheduler.running) < 2:
        h.step()
    tables = [sequence.allocation.block_table[:8] for sequence in h.engine.scheduler.running]
    assert tables[0] == tables[1]
    h.drain()
    first_token = hash((0, prefix[0]))
    assert h.worker.computed.count(first_token) == 1
    assert h.engine.block_pool.match(hashes) == 8
    assert [h.tokens(name) for name in names] == [continuation(p, 6 * B) for p in prompts]


def test_the_youngest_is_preempted_and_its_blocks_stay_cached(start):
    h = start(blocks=9)
    old, young = (h.add(prompt_of(2 * B, seed), max_tokens=3 * B + 4) for seed in (1, 2))
    while not h.engine.scheduler.preemptions:
        h.step()
    assert [s.request.id for s in h.engine.scheduler.running] == [old]
    h.drain()
    assert h.tokens(young) == continuation(prompt_of(2 * B, 2), 3 * B + 4)
    assert h.worker.computed.count(hash((0, prompt_of(1, 2)[0]))) == 1


def test_cancelling_frees_blocks_at_once_with_steps_in_flight(start):
    h = start()
    name = h.add(prompt_of(100), max_tokens=100, n=3)
    for _ in range(6):
        h.step()
    h.schedule()
    assert len(h.queue) == 2
    h.engine.abort_request(name)
    assert h.engine.load().used_blocks == 0
    before = h.tokens(name)
    h.drain()
    assert h.tokens(name) == before


@pytest.mark.parametrize("length", [2 * B - 1, 2 * B, 2 * B + 1])
def test_a_repeated_prompt_reuses_whole_blocks_but_for_its_last_token(start, length):
    h = start()
    for expected in 0, min(length - 1, length // B * B):
        name = h.add(prompt_of(length), max_tokens=4)
        h.drain()
        assert (h.cached(name), h.tokens(name)) == (expected, continuation(prompt_of(length), 4))


def test_the_next_turn_reuses_the_answer_too(start):
    h = start()
    first = h.add(prompt_of(20), max_tokens=50)
    h.drain()
    second = h.add(prompt_of(20) + h.tokens(first) + [7], max_tokens=1)
    h.drain()
    assert h.cached(second) == 4 * B


@pytest.mark.parametrize("caching", [True, False])
def test_choices_share_their_prompt(start, caching):
    h = start(enable_prefix_caching=caching)
    h.add(prompt_of(10 * B + 1), max_tokens=1, n=8)
    h.drain()
    assert len(h.worker.computed) == 10 * B + 8


def test_with_caching_off_nothing_is_reused_or_kept(start):
    h = start(enable_prefix_caching=False)
    names = [h.add(prompt_of(100), max_tokens=40) for _ in range(2)]
    h.drain()
    assert [h.cached(name) for name in names] == [0, 0]
    assert h.engine.load().cached_blocks == 0


def test_salts_keep_caches_apart(start):
    h, cached = start(), []
    for salt in "a", "b", "a":
        name = h.add(prompt_of(40), max_tokens=1, cache_salt=salt)
        h.drain()
        cached.append(h.cached(name))
    assert cached == [0, 0, 2 * B]


def test_a_long_prefill_is_cut_to_the_step_time_and_holds_up_nobody(start):
    h = start(max_step_ms=50)
    stream = h.add(prompt_of(5), max_tokens=500)
    h.step()
    long = h.add(prompt_of(1000, seed=1), max_tokens=1)
    h.step(), h.step()
    short = h.add(prompt_of(20, seed=2), max_tokens=1)
    while (long, 0) not in h.finished:
        h.step()
    assert list(h.finished) == [(short, 0), (long, 0)]
    assert len(h.tokens(stream)) == len(h.received)
    assert max(sum(n for _, n in decode_step(step).scheduled_tokens) for step in h.sent) <= 1.5 * 50


def test_on_a_fast_device_streams_keep_a_readers_pace_through_a_long_prefill():
    gpu, cpu = StepCostModel(33e-6, math.inf, 0.1), StepCostModel(1e-3, math.inf, 0.1)
    assert gpu.prefill_budget(decode_work=0) * 33e-6 == pytest.approx(0.1)
    assert 0.04 < (4 + gpu.prefill_budget(decode_work=4)) * 33e-6 < 0.05
    assert 4 + cpu.prefill_budget(decode_work=4) == pytest.approx(100)


def test_a_refused_request_changes_nothing(start):
    h = start(blocks=4)
    good = make_request(h.spec, "x", prompt_of(10), {"max_tokens": 1})
    for bad, message in [
        (replace(good, tokenizer_fingerprint="other"), "another model"),
        (replace(good, prompt=prompt_of(64)), "64 tokens.*kv_cache_tokens"),
        (replace(good, prompt=[5, -1]), "token id -1"),
        (replace(good, outputs={0: [10**6]}), "token id 1000000"),
    ]:
        with pytest.raises(RequestError, match=message):
            h.engine.add_request(bad)
    assert h.engine.load().waiting == 0
    name = h.add(prompt_of(10))  # with no max_tokens, it takes what fits
    h.drain()
    assert (len(h.tokens(name)), h.finished[name, 0]) == (54, "length")


class MostRecentlyUsed(LeastRecentlyUsed):
    def rank(self, block):
        return -block.last_used


@pytest.mark.parametrize(
    ("policy", "order"), [(LeastRecentlyUsed, "bac"), (MostRecentlyUsed, "cba")]
)
def test_leaves_are_evicted_before_parents_in_the_policys_order(policy, order):
    pool = BlockPool(3, policy())
    a = pool.cache_block(pool.allocate(), b"a", None)
    for blocks in (
        [a, pool.cache_block(pool.allocate(), b"b", a)],
        [pool.cache_block(pool.allocate(), b"c", None)],
    ):
        pool.eviction.on_free(blocks, 0, is_agent_turn=False)
        pool.free(blocks)
    for name in order:
        assert pool.match([name.encode()]) == 1
        pool.evict()
        assert pool.match([name.encode()]) == 0


def test_the_integrity_check_finds_a_leak():
    pool = BlockPool(2)
    block = pool.allocate()
    pool.check([[block]])
    with pytest.raises(AssertionError, match="lost"):
        pool.check([])
