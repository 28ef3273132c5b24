"""What the planner chooses to read and write, on a real engine with a clock of its own."""

import math
from dataclasses import replace

import pytest

from replica.input_processor import make_request
from replica.kv_store.known_runs import KnownRuns
from replica.kv_store.runs import runs_of
from replica.protocol.requests import RetainedPrefix
from tests.support.engines import FakeWorker, Harness, prompt_of, spec_of

PROMPT = prompt_of(330)  # 20 blocks, which take a third of a second


@pytest.fixture(scope="module")
def spec(tiny_model):
    return spec_of(tiny_model, kv_store="never-opened")


@pytest.fixture
def h(spec):
    harness = Harness(spec, FakeWorker(spec))
    harness.planner = harness.engine.store_planner
    return harness


def add(h, prompt, session=b"", retention=(), is_agent_turn=False, **options):
    options = {"ignore_eos": True, "max_tokens": 2} | options
    request = make_request(h.spec, str(next(h.names)), prompt, options)
    request = replace(request, session=session, retention=retention, is_agent_turn=is_agent_turn)
    return request, h.engine.add_request(request)


def run(h, prompt, **options):
    """Answer it, with nothing found in the store."""
    request, read = add(h, prompt, **options)
    if read:
        h.planner.finish_read(read, 0, 0)
    h.drain()
    return request


def writes(h):
    done = []
    while write := h.planner.next_write():
        h.planner.finish_write(write, stored=True, written_bytes=len(write.hashes))
        done.append((write.run.start, write.run.end) if write.hashes else "mark")
    return done


def test_a_prompt_that_comes_once_is_written_only_at_a_drain_the_latest_first(h):
    run(h, PROMPT)
    run(h, prompt_of(100, 1), max_tokens=30)
    assert writes(h) == []
    h.planner.start_drain()
    assert writes(h) == [(0, 6), (0, 8), (0, 16), (16, 20)]


def test_choices_that_share_a_prompt_have_not_reused_it(h):
    run(h, PROMPT, n=2)
    assert writes(h) == []


def test_of_a_shared_prefix_only_what_is_reused_is_written_and_only_once(h):
    written = []
    for seed in 1, 2, 3:
        run(h, PROMPT + prompt_of(200, seed))
        written.append(writes(h))
    assert written == [[], [(0, 16), (16, 20)], []]


def test_a_conversation_that_continues_is_written_with_no_session(h):
    run(h, PROMPT)
    run(h, PROMPT + prompt_of(100, 1))
    assert writes(h) == [(0, 16), (16, 26)]


@pytest.mark.parametrize("live", [{"session": b"s"}, {"is_agent_turn": True}])
def test_a_session_is_written_with_its_answer_and_a_retained_prefix_up_to_its_mark(h, live):
    run(h, PROMPT, max_tokens=220, **live)
    assert writes(h) == [(0, 16), (16, 20), (16, 32)]
    run(h, prompt_of(330, 1), retention=(RetainedPrefix(100, 300),))
    assert writes(h) == [(0, 6)]


def test_a_prefix_that_is_only_reused_is_marked_every_ten_minutes(h):
    marks = []
    for wait_s in 0, 300, 400, 10:
        h.now += wait_s
        run(h, PROMPT, session=b"s")
        marks.append(writes(h).count("mark"))
    assert marks == [0, 0, 1, 0]


def test_writes_keep_to_the_rate_except_at_a_drain(h):
    h.planner.assume_speeds(1e-6, 1e-3, write_blocks_per_s=1)
    run(h, prompt_of(1000), session=b"s")
    assert writes(h) == [(0, 16)]
    assert h.planner.write_wait_s() == pytest.approx(6)  # ten seconds' worth may go at once
    h.now += 6
    assert writes(h) == [(16, 32)]
    h.planner.start_drain()
    assert writes(h) == [(32, 48), (48, 62)]


def test_the_queue_is_bounded_and_skips_what_has_been_evicted(h):
    request = run(h, PROMPT, session=b"s")
    for number in range(300):
        h.planner.on_finish(request, [b"%d" % number] * 20, 0)
    assert writes(h) == []
    assert h.planner.write_wait_s() == math.inf


@pytest.mark.parametrize(
    ("token_s", "delay_s", "known", "reads"),
    [
        (1e-5, 0.001, False, True),
        (1e-5, 0.1, False, False),  # too long to spend on a chance
        (1e-5, 0.1, True, True),
        (1e-5, 1.0, True, False),
        (1e-2, 0.001, True, False),
    ],
)
def test_it_reads_only_when_that_is_quicker(h, token_s, delay_s, known, reads):
    h.planner.assume_speeds(token_s, delay_s, 1)
    hashes = make_request(h.spec, "", PROMPT, {}).hashes
    h.planner.on_listing(KnownRuns((run, 0.0) for run in runs_of(hashes, 0, 16) * known), 0)
    assert bool(add(h, PROMPT)[1]) == reads
    assert h.step() != reads  # a request waits for its read


def test_a_miss_does_not_start_another_request_whose_read_shares_its_first_block(h):
    cold, stored = add(h, PROMPT[:16] + prompt_of(600, 1))[1], add(h, PROMPT)[1]
    assert not h.planner.on_lookup(cold, 0, 1e-3)
    h.planner.finish_read(cold, 0, 0)
    assert not h.step()
    h.planner.finish_read(stored, 0, 0)
    h.drain()
    assert not h.engine.kv_cache_manager.pending_blocks


def test_slow_reads_stop_reading_until_they_are_forgotten(h):
    h.planner.assume_speeds(5e-4, 1e-3, 1)
    for read in [add(h, prompt_of(330, seed))[1] for seed in (3, 4)]:
        h.planner.finish_read(read, blocks=20, seconds=10)
    assert add(h, prompt_of(330, 1))[1] is None
    h.now += 600
    assert add(h, prompt_of(330, 2))[1]


def test_the_pause_after_a_failure_doubles_until_a_read_succeeds(h):
    pauses = []
    for seed, failed in enumerate([True, True, True, False, True]):
        h.planner.finish_read(add(h, prompt_of(330, seed))[1], 0, 0, failed)
        began = h.now
        while h.engine.stats().store.read_s_per_token == math.inf:
            assert add(h, prompt_of(330, 100 + h.now))[1] is None
            h.now += 1
        pauses.append(h.now - began)
    assert pauses == [1, 2, 4, 0, 1]
