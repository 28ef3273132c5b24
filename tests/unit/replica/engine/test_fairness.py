"""One client's heavy request, and another's small one, on the fake worker's clock."""

from dataclasses import replace

import pytest

from replica.engine.policies.shortest_first import MAX_OVERTAKE_S
from replica.input_processor import make_request
from replica.protocol.steps import decode_step
from tests.support.engines import FakeWorker, Harness, continuation, prompt_of, spec_of

B = 16


@pytest.fixture
def start(tiny_model):
    def start(blocks=1024, s_per_token=1e-3, **settings):
        spec = spec_of(tiny_model, kv_cache_tokens=blocks * B, **settings)
        return Harness(spec, FakeWorker(spec, s_per_token))

    return start


def steps_to_answer(h, length=5):
    """Add a small request, and count the steps until it has its two tokens."""
    prompt, before = prompt_of(length, seed=-len(h.received)), len(h.received)
    name = h.add(prompt, max_tokens=2)
    while (name, 0) not in h.finished:
        assert h.step()
    assert h.tokens(name) == continuation(prompt, 2)
    return len(h.received) - before


def add_batch(h, parent, prompts, **options):
    for index, prompt in enumerate(prompts):
        request = make_request(h.spec, f"{parent}{index}", prompt, {"ignore_eos": True} | options)
        h.engine.add_request(replace(request, parent_id=parent))


@pytest.mark.parametrize("beams", [False, True])
def test_requests_that_hold_every_slot_give_one_up_and_lose_nothing(start, beams):
    def run(disturbed):
        h = start(max_num_seqs=32)
        options = {"n": 16, "max_tokens": 30, "use_beam_search": beams}
        names = [h.add(prompt_of(5, seed), **options) for seed in range(3)]
        for _ in range(6):
            h.step()
        if disturbed:
            assert steps_to_answer(h) <= 5
        h.drain()
        return [h.tokens(name, choice) for name in names for choice in range(16)]

    assert run(disturbed=True) == run(disturbed=False)


@pytest.mark.parametrize(("length", "max_tokens"), [(3, 200), (3, 1), (200, 1)])
def test_the_prompts_of_one_request_count_as_one_however_many_wait(start, length, max_tokens):
    h = start(max_num_seqs=16)
    for parent in "abc":
        prompts = [[ord(parent), *prompt_of(length, seed)] for seed in range(300)]
        add_batch(h, parent, prompts, max_tokens=max_tokens)
    for _ in range(10):
        assert h.step()
    h.now += MAX_OVERTAKE_S
    assert steps_to_answer(h) <= 5
    assert h.engine.load().waiting > 256


def test_a_small_request_passes_more_heavy_ones_than_have_a_fair_share(start):
    h = start(max_num_seqs=64)
    for seed in range(20):
        h.add(prompt_of(5, seed), n=8, max_tokens=300)
    for _ in range(6):
        h.step()
    assert steps_to_answer(h) <= 5


def test_a_small_request_passes_a_few_prompts_that_fill_the_cache(start):
    h = start(blocks=4 * 21 + 3, speculative_tokens=0)
    add_batch(h, "heavy", [prompt_of(20 * B + 1, seed) for seed in range(8)], max_tokens=300)
    while len(h.tokens("heavy3")) < 2:
        assert h.step()
    assert steps_to_answer(h) <= 5


def test_nothing_is_preempted_for_a_prompt_that_would_still_not_fit(start):
    h = start(blocks=120, max_num_seqs=64)
    h.add(prompt_of(5), n=12, max_tokens=40)
    h.step(), h.step()
    add_batch(h, "large", [prompt_of(60 * B, seed) for seed in (1, 2)], max_tokens=40)
    for _ in range(30):
        h.step()
    assert h.engine.scheduler.preemptions == 0


def test_ordinary_requests_are_not_preempted_for_later_ones(start):
    h = start(max_num_seqs=64)
    for seed in range(40):
        h.add(prompt_of(5, seed), n=4, max_tokens=6)
    h.drain()
    assert h.engine.scheduler.preemptions == 0


@pytest.mark.parametrize("n", [8, 40])
def test_a_request_that_fills_the_cache_stops_no_other(start, n):
    h = start(blocks=96, speculative_tokens=0)
    add_batch(h, "heavy", [prompt_of(5, 100 + seed) for seed in range(n)], max_tokens=500)
    h.step()
    stream = h.add(prompt_of(5, seed=1), max_tokens=500)
    while h.engine.scheduler.preemptions < 3:
        assert h.step()
    h.now += MAX_OVERTAKE_S
    before = len(h.tokens(stream)), len(h.received)
    assert max(steps_to_answer(h) for _ in range(5)) <= B + 5
    assert len(h.tokens(stream)) - before[0] >= 0.8 * (len(h.received) - before[1])
    assert ("heavy0", 0) not in h.finished


def test_an_aged_prefill_keeps_most_of_each_step_but_not_all(start):
    h = start(s_per_token=0.02, max_step_ms=2000)
    long = h.add(prompt_of(1020), max_tokens=1)
    h.step()
    h.now += MAX_OVERTAKE_S
    first = len(h.sent)
    assert steps_to_answer(h, length=40) <= 7
    assert (long, 0) not in h.finished
    alone = start(s_per_token=0.02, max_step_ms=2000)
    alone.add(prompt_of(1020), max_tokens=1)
    while len(alone.sent) < len(h.sent):
        assert alone.step()
    for steps in zip(h.sent[first:], alone.sent[first:], strict=True):
        shared, whole = (dict(decode_step(step).scheduled_tokens)[0] for step in steps)
        assert shared >= 0.7 * whole


def test_small_requests_pass_a_prompt_that_waits_for_blocks_which_still_starts(start):
    h = start(blocks=64)
    stream = h.add(prompt_of(20 * B), max_tokens=100)
    h.step()
    large = h.add(prompt_of(50 * B, seed=1), max_tokens=1)
    h.now += MAX_OVERTAKE_S + 1
    while (stream, 0) not in h.finished:
        assert steps_to_answer(h) <= 8
    for _ in range(10):
        steps_to_answer(h)
    assert (large, 0) in h.finished


def test_a_preempted_sequence_counts_what_it_must_compute_again(start):
    h = start(blocks=40, speculative_tokens=0)
    h.add(prompt_of(20 * B), max_tokens=20 * B)
    h.step()
    young = h.add(prompt_of(8, seed=1), max_tokens=20 * B)
    while not h.engine.scheduler.preemptions:
        assert h.step()
    assert h.engine.load().pending_prefill_tokens <= 2 * B  # most of it is still cached
    while h.engine.block_pool.cached:
        h.engine.block_pool.evict()
    assert h.engine.load().pending_prefill_tokens == 8 + len(h.tokens(young)) > 5 * B


def test_a_waiting_request_counts_a_hit_that_is_evicted(start):
    h = start(max_num_seqs=1)
    h.add(prompt_of(10 * B), max_tokens=1)
    h.drain()
    h.add([*prompt_of(10 * B), 5], max_tokens=1)
    assert h.engine.load().pending_prefill_tokens == 1
    for _ in range(4):
        h.engine.block_pool.evict()
    assert h.engine.load().pending_prefill_tokens == 4 * B + 1


def test_embeddings_go_to_the_worker_once_for_all_choices(start):
    h = start()
    embeds = bytes(range(256)) * (4 * 800 * h.spec.architecture.embedding_size // 256)
    h.add(embeds, n=64, max_tokens=1)
    h.drain()
    sent = sum(len(new.embeds) for step in h.sent for new in decode_step(step).new_requests)
    assert len(embeds) <= sent < 1.1 * len(embeds)
