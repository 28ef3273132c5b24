"""A hybrid model resumes from snapshots of its recurrent state."""

import asyncio
from dataclasses import replace

import pytest

from replica.errors import RequestError
from replica.input_processor import make_request
from replica.kv_cache import peer_connector
from replica.kv_cache.transfers import TransferQueue
from replica.kv_cache.warm_prompts import pin_warm_prompts
from replica.kv_cache.windows.hashes import WindowShape, group_of
from replica.kv_store import store_connector
from replica.protocol.requests import PrefixHolder
from replica.worker.model_runner import ModelRunner
from router.view import FleetView
from tests.support.engines import FakeWorker, Harness, continuation, prompt_of, spec_of
from tests.support.families import save_family
from tests.support.kv_store import answer, replica, reused, with_store
from tests.unit.replica.kv_cache.test_peer_connector import ask, fleet
from tests.unit.replica.kv_cache.test_windows import SYSTEM, hit
from tests.unit.replica.worker.test_families import EXACT

STATE = 6  # blocks
AFTER_SYSTEM = {"branch_points": (len(SYSTEM) + 3,)}
TOOL_RESULT = {"ends_with_tool_result": True}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("qwen"), "qwen3_5_text")


def start(model, tokens=4096, host_blocks=0, **settings):
    settings = {"max_num_batched_tokens": 200, "eviction_policy": "lru"} | settings
    spec = spec_of(model, kv_cache_tokens=tokens, speculative_tokens=0, **settings)
    spec = replace(spec, max_length=4096)
    return Harness(spec, FakeWorker(spec, host_blocks=host_blocks, state_blocks=STATE))


def snapshots(harness):
    """Their positions."""
    return sorted(16 * b.depth for b in harness.engine.block_pool.tree.values() if b.window)


def routed_hit(engine, spec, prompt):
    view = FleetView()
    view.update({"a": engine.stats()})
    request = make_request(spec, "", prompt, {"max_tokens": 1})
    return view.hits(request)["a"], view.store_hit(request)


def test_a_sequence_of_kv_cache_tokens_fits_even_when_it_resumes(tiny_model):
    harness = start(tiny_model, 320)
    hit(harness, prompt_of(100), hints={"branch_points": (64,)})
    assert hit(harness, prompt_of(64) + prompt_of(200, 1), 56) == 64
    with pytest.raises(RequestError, match=r"320.*kv_cache_tokens"):
        harness.add(prompt_of(320), max_tokens=1)


def test_snapshots_are_written_within_a_chunk_and_an_answer_leaves_only_its_last(tiny_model):
    harness = start(tiny_model, max_num_batched_tokens=4096, max_step_ms=1e6)
    hit(harness, SYSTEM + prompt_of(100, 1), 70, hints=AFTER_SYSTEM)
    assert snapshots(harness) == [480, 576, 640]
    assert harness.engine.counters().steps == 70


@pytest.mark.parametrize(
    ("question", "hints", "hits"),
    [
        (300, AFTER_SYSTEM, [0, 480, 480]),
        (300, {}, [0, 0, 480]),  # the second request shows where they branch
        (120, {}, [0, 336, 480]),  # and finds the snapshot that a long text has near its end
    ],
)
def test_a_shared_prefix(tiny_model, question, hints, hits):
    harness = start(tiny_model)
    prompts = [SYSTEM + prompt_of(question, seed) for seed in (1, 2, 3)]
    assert [hit(harness, prompt, hints=hints) for prompt in prompts] == hits


@pytest.mark.parametrize("first_has_ended", [False, True])
def test_a_burst_with_no_hints_computes_its_prefix_once(tiny_model, first_has_ended):
    harness = start(tiny_model)
    if first_has_ended:  # which leaves the blocks, but no snapshot
        hit(harness, SYSTEM + prompt_of(300, 9))
    names = [harness.add(SYSTEM + prompt_of(300, seed), max_tokens=2) for seed in (1, 2, 3, 4)]
    harness.drain()
    assert sorted(map(harness.cached, names)) == [0, 480, 480, 480]
    missed = [harness.outputs[name, 0][0].no_snapshot_tokens for name in names]
    assert sum(missed) == 480 * first_has_ended


def test_choices_share_their_prompt_even_with_no_prefix_cache(tiny_model):
    harness = start(tiny_model, enable_prefix_caching=False, max_step_ms=1e6)
    hit(harness, prompt_of(96), 1, n=3)
    assert len(harness.worker.computed) == 96 + 2 * 16
    assert harness.engine.counters().steps == 2
    assert not snapshots(harness)


def test_a_resumed_answer_and_an_aborted_prefill_go_on_from_where_they_were(tiny_model):
    harness, prompt = start(tiny_model), prompt_of(700)
    name = harness.add(prompt, max_tokens=1)
    harness.step()
    computed = len(harness.worker.computed)
    assert computed >= 16
    harness.engine.abort_request(name)
    harness.drain()
    whole, request = continuation(prompt, 50), make_request(harness.spec, "b", prompt, {})
    sampling = request.sampling._replace(max_tokens=50)
    harness.engine.add_request(replace(request, sampling=sampling, outputs={0: whole[:45]}))
    harness.drain()
    assert (harness.cached("b"), harness.tokens("b")) == (computed // 16 * 16, whole[45:])
    assert hit(harness, prompt + whole) == 736


def test_a_long_sequence_that_is_preempted_for_memory_can_resume(tiny_model):
    harness, prompts = start(tiny_model, 1130), [prompt_of(400, seed) for seed in (1, 2)]
    names = [harness.add(prompt, max_tokens=90) for prompt in prompts]
    while not harness.engine.counters().preemptions:
        assert harness.step()
    (victim,) = harness.engine.scheduler.waiting
    assert harness.engine.kv_cache_manager.match(victim) >= 24
    harness.drain()
    assert [*map(harness.tokens, names)] == [continuation(prompt, 90) for prompt in prompts]


def test_choices_that_do_not_all_fit_at_once_still_share_their_prompt(tiny_model):
    harness = start(tiny_model, 640)
    hit(harness, prompt_of(293), 30, n=9)
    assert len(harness.worker.computed) < 288 + 9 * (5 + 30) + 60


def test_a_system_prompt_keeps_its_snapshot_when_running_sequences_fill_the_cache(tiny_model):
    harness = start(tiny_model, 1024)
    names = [
        harness.add(SYSTEM + prompt_of(20, seed), max_tokens=120, hints=AFTER_SYSTEM)
        for seed in range(1, 7)
    ]
    harness.drain()
    assert harness.engine.counters().preemptions
    assert sorted(map(harness.cached, names)) == [0] + [480] * 5
    assert len(harness.worker.computed) < 480 + 6 * 140 + 300


def test_a_long_session_keeps_few_snapshots_and_one_is_where_its_user_last_spoke(tiny_model):
    harness = start(tiny_model)
    asked = history = prompt_of(100)
    hit(harness, history, 20)
    for turn in range(12):
        history = history + continuation(history, 20)
        cached = (len(history) - 1) // 16 * 16
        history += prompt_of(30, turn)
        assert hit(harness, history, 20, hints=TOOL_RESULT) == cached
    assert len(snapshots(harness)) <= 5
    assert hit(harness, asked + prompt_of(50, 99)) == 96  # the template has dropped all reasoning


@pytest.mark.parametrize("policy", ["lru", "reuse"])
def test_an_older_snapshot_outlasts_newer_ones_that_save_less(tiny_model, policy):
    harness, document = start(tiny_model, 1200, eviction_policy=policy), prompt_of(600)
    hit(harness, document, hints=TOOL_RESULT)
    harness.now += 60
    chats = [prompt_of(20, seed) for seed in range(1, 13)]  # each takes 7 blocks of the 87
    for chat in chats:
        hit(harness, chat)
    assert hit(harness, [*document, 5], hints=TOOL_RESULT) == 592
    assert hit(harness, chats[0]) == 0
    assert harness.outputs["14", 0][0].no_snapshot_tokens == 0  # its block has gone with it


@pytest.mark.parametrize(("length", "at_once", "n"), [(400, 1, 1), (40, 5, 1), (40, 1, 6)])
def test_pinned_and_retained_prefixes_keep_their_snapshots(tiny_model, length, at_once, n):
    harness, marked = start(tiny_model, 1300), prompt_of(70, 77)
    spec = replace(harness.spec, warm_prompts=(tuple(prompt_of(50)),))
    (warm,) = pin_warm_prompts(spec, harness.engine.block_pool)
    harness.engine.add_request(warm)
    hit(harness, marked, retention=[(70, 300)])
    for wave in range(1, 5):
        for seed in range(at_once):
            harness.add(prompt_of(length, 100 * wave + seed), max_tokens=30, n=n, temperature=1)
        harness.drain()
    assert harness.engine.counters().evictions
    assert (hit(harness, prompt_of(60)), hit(harness, marked)) == (48, 64)


def test_a_full_host_tier_gives_up_small_snapshots_before_a_long_prefix(tiny_model):
    harness = start(tiny_model, 640, host_blocks=70)
    hit(harness, document := prompt_of(600), hints=TOOL_RESULT)
    for seed in range(1, 15):  # each takes 7 blocks
        hit(harness, prompt_of(20, seed))
    assert hit(harness, [*document, 5], hints=TOOL_RESULT) == 592
    assert harness.engine.counters().restored_blocks


def test_a_snapshot_follows_its_prefix_to_the_host_and_back(tiny_model):
    harness = start(tiny_model, 640, host_blocks=200)
    for seed in 0, 1, 2:
        hit(harness, prompt_of(490, seed))
    assert routed_hit(harness.engine, harness.spec, prompt_of(500))[0] == 480
    assert hit(harness, prompt_of(490) + prompt_of(40, 9)) == 480
    assert harness.engine.counters().restored_blocks == 30


def test_the_router_sees_just_what_can_be_resumed(tiny_model):
    harness, prompt = start(tiny_model), prompt_of(1020)
    options = {"max_tokens": 1, "hints": {"branch_points": (530,), **TOOL_RESULT}}
    harness.add(prompt, **options)
    for _ in "accepted", "computed":
        lengths = 500, 600, 1000, 1015
        hits = [routed_hit(harness.engine, harness.spec, prompt[:n])[0] for n in lengths]
        assert hits == [0, 528, 528, 1008]  # no ordinary summary would list block 33 or 63
        harness.drain()


def test_a_move_waits_for_those_that_it_depends_on():
    queue = TransferQueue(8, 16)
    for source, target in (0, 1), (0, 2), (3, 0), (0, 4):
        queue.move(source, target)
    assert [(t.sources, t.targets) for t in queue.take()] == [
        ([0, 0], [1, 2]),
        ([3], [0]),
        ([0], [4]),
    ]


def test_a_state_may_take_more_blocks_than_a_byte_counts():
    owner, *named = WindowShape(900, 1).chain([bytes(range(16))])
    assert [group_of(name, owner) for name in named] == [*range(900)]


def test_what_states_have_left_in_a_page_does_not_reach_attention(qwen):
    """Read as keys and values of 16 bits, a state's floats may be anything."""
    answers = []
    for fill in 0, -1:
        harness = Harness(spec_of(qwen, kv_cache_tokens=256, **EXACT))
        harness.worker._offloader._device_pool.fill_(fill)
        name = harness.add(prompt_of(21), max_tokens=14, logprobs=1)
        harness.drain()
        answers.append([entry for output in harness.outputs[name, 0] for entry in output.logprobs])
    assert answers[0] == answers[1] != []


def test_a_peer_sends_its_snapshot_and_the_bits_are_the_same(qwen, monkeypatch):
    monkeypatch.setattr(peer_connector, "_CHUNK_BYTES", 15_000)  # which splits the snapshot
    spec = spec_of(qwen, kv_cache_tokens=2048, host_cache_gb=0.01, max_replicas=3, **EXACT)
    prompt = [*SYSTEM, 7]

    async def main():
        async with fleet(spec, spec, spec) as (peers, a, b, c):
            _, expected = await ask(a, prompt)
            while a.core.block_pool.cached:
                a.core.block_pool.evict()
            assert await ask(b, prompt, PrefixHolder("a", 30)) == (480, expected)
            assert b.core.counters().copied_blocks == 30 + b.core.kv_cache_manager.state_blocks
            await c.peer_connector.warm_up([peers["b"]], 30)
            assert await ask(c, prompt) == (480, expected)

    asyncio.run(main())


@pytest.mark.parametrize("warm_up", [False, True])
def test_the_store_gives_the_same_bits_after_a_restart(qwen, tmp_path, monkeypatch, warm_up):
    monkeypatch.setattr(store_connector, "_LOOKUP_GRACE_S", 30)
    spec, prompt = with_store(spec_of(qwen, **EXACT), tmp_path), [*SYSTEM, 7]

    async def main():
        async with replica(spec, ModelRunner(spec)) as old:
            expected = await answer(old, prompt, seed=1, logprobs=2)
            await old.save_to_store(30)
        async with replica(spec, ModelRunner(spec)) as new:
            await new.warm_up_from_store(30 * warm_up)
            assert routed_hit(new.core, spec, prompt)[0] == 480 * warm_up
            outputs = await answer(new, prompt, seed=1, logprobs=2)
        assert outputs[0].cached_tokens == 480
        assert [e for o in outputs for e in o.logprobs] == [e for o in expected for e in o.logprobs]

    asyncio.run(main())


def test_the_store_is_listed_and_read_only_up_to_a_snapshot(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(store_connector, "_LOOKUP_GRACE_S", 30)
    spec, document = with_store(spec_of(tiny_model, speculative_tokens=0), tmp_path), prompt_of(700)

    async def main():
        async with replica(spec, FakeWorker(spec, state_blocks=40)) as old:
            await reused(old, document, session=b"a")
            await reused(old, document[:200] + prompt_of(70, 1))
            assert await reused(old, document[:200] + prompt_of(70, 2)) == 192
        for length, expected in (99, 0), (600, 192), (700, 688):
            async with replica(spec, FakeWorker(spec, state_blocks=40)) as new:
                await new.store._first_listing
                assert routed_hit(new.core, spec, document[:length]) == (0, expected)
                assert await reused(new, document[:length]) == expected

    asyncio.run(main())
