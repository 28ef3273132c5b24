"""The host tier, eviction and pins."""

import logging
from random import Random

import pytest

from replica import LLM
from replica.errors import SetupError
from replica.protocol.block_hashes import hash_blocks, root_hash
from tests.support.engines import FakeWorker, Harness, continuation, prompt_of, spec_of
from tests.unit.replica.test_determinism import flat

OPTIONS = {"max_tokens": 20, "logprobs": 2, "temperature": 1, "seed": 3}


def ask(harness, prompt, **options):
    name = harness.add(prompt, **OPTIONS | options)
    harness.drain()
    return harness.cached(name), flat(harness.outputs[name, 0])


@pytest.mark.parametrize("block_size", [16, 32])
def test_evicted_blocks_come_back_from_the_host_bit_identical(tiny_model, block_size):
    settings = {"kv_cache_tokens": 192, "block_size": block_size}
    tiered, plain = (Harness(spec_of(tiny_model, host_cache_gb=gb, **settings)) for gb in (0.01, 0))
    for harness, cached in (tiered, 128), (plain, 0):
        first = ask(harness, prompt_of(140))
        for other in 1, 2:
            ask(harness, prompt_of(160, other))
        assert ask(harness, prompt_of(140)) == (cached, first[1])
    assert tiered.engine.counters().restored_blocks == 128 // block_size


def test_a_preempted_sequence_returns_from_the_host_without_computing_again(tiny_model):
    spec = spec_of(tiny_model, kv_cache_tokens=256, speculative_tokens=0)
    computed = []
    for host_blocks in 0, 64:
        harness = Harness(spec, FakeWorker(spec, host_blocks=host_blocks))
        names = [harness.add(prompt_of(90, n), max_tokens=160) for n in range(2)]
        harness.drain()
        assert harness.engine.counters().preemptions
        assert harness.tokens(names[1]) == continuation(prompt_of(90, 1), 160)
        computed.append(len(harness.worker.computed))
    assert computed[1] < 2 * 250 + 20 < computed[0] - 50


def test_others_go_on_stepping_while_blocks_come_from_the_host(tiny_model):
    spec = spec_of(tiny_model, kv_cache_tokens=512, speculative_tokens=0)
    harness = Harness(spec, FakeWorker(spec, host_blocks=64))
    for seed in range(3):
        ask(harness, prompt_of(300, seed))
    stream = harness.add(prompt_of(5, 9), max_tokens=60)
    harness.step()
    execute = harness.worker.execute
    harness.worker.execute = lambda step: execute(step)._replace(unfinished_transfers=99)
    returning = harness.add(prompt_of(300), max_tokens=1)
    for _ in range(20):
        harness.step()
    assert (len(harness.tokens(stream)), harness.tokens(returning)) == (21, [])
    harness.worker.execute = execute
    for _ in range(4):
        harness.step()
    assert (harness.cached(returning), harness.tokens(returning)) == (
        288,
        continuation(prompt_of(300), 1),
    )


def test_more_host_memory_than_there_is_names_the_setting(tiny_model):
    with pytest.raises(
        SetupError, match="host_cache_gb is 1e\\+06 for each replica, but the host has"
    ):
        LLM(tiny_model, device="cpu", host_cache_gb=1e6)


def hit_rate(model, policy, prompts):
    spec = spec_of(model, kv_cache_tokens=4096, eviction_policy=policy, max_step_ms=1e6)
    harness = Harness(spec, FakeWorker(spec))
    harness.engine.check = lambda: None
    cached = [ask(harness, prompt, max_tokens=1)[0] for prompt in prompts]
    return sum(cached) / sum(map(len, prompts))


def test_eviction_learns_that_system_prompts_come_back_and_documents_do_not(tiny_model):
    rng = Random(0)
    prompts = [
        prompt_of(200, rng.randrange(14)) + prompt_of(20, n) if n % 2 else prompt_of(600, n + 99)
        for n in range(400)
    ]
    ours, lru = (hit_rate(tiny_model, policy, prompts) for policy in ("reuse", "lru"))
    assert ours > 2 * lru > 0


def test_eviction_keeps_up_with_lru_when_only_recency_matters(tiny_model):
    """Each prompt is in demand for a while, and then never again."""
    rng = Random(0)
    prompts = [[*prompt_of(300, n // 6 + rng.randrange(10)), 9] for n in range(600)]
    ours, lru = (hit_rate(tiny_model, policy, prompts) for policy in ("reuse", "lru"))
    assert ours >= 0.97 * lru > 0.5


RULES = "the rules of the house " * 6


def chat(llm, system):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "hi"}]
    return llm.chat(messages, max_tokens=1, progress=False)[0].cached_tokens


def test_a_warm_prompt_is_there_from_the_start_and_stays_but_blocks_no_request(tiny_model):
    llm = LLM(tiny_model, device="cpu", kv_cache_tokens=256, warm_prompts=[RULES])
    assert (pinned := chat(llm, RULES)) == len(llm._spec.warm_prompts[0]) // 16 * 16 > 64
    llm.generate([prompt_of(120, n) for n in range(6)], max_tokens=1, progress=False)
    assert chat(llm, RULES) == pinned
    (whole,) = llm.generate(prompt_of(250), max_tokens=6, ignore_eos=True, progress=False)
    assert len(whole.choices[0].token_ids) == 6
    assert chat(llm, RULES) == 0
    for seed in range(6):
        llm.generate(prompt_of(120, seed), max_tokens=1, progress=False)
    assert chat(llm, RULES) == pinned


def test_pins_take_half_of_the_cache_at_most(tiny_model, caplog):
    with caplog.at_level(logging.WARNING):
        llm = LLM(tiny_model, device="cpu", kv_cache_tokens=256, warm_prompts=[RULES, "x" + RULES])
    assert len(llm._loop.engine.block_pool.pinned) == 8
    assert "warm_prompts, number 2: only" in caplog.text
    root = root_hash(llm._spec.fingerprint, "")
    assert llm._loop.engine.block_pool.pinned >= set(
        hash_blocks(root, llm._spec.warm_prompts[0], 16)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warm_prompts": "one text"}, "must be a list"),
        ({"warm_prompts": [RULES], "max_model_len": 32}, "number 1: it has"),
        ({"warm_prompts": [RULES], "enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"host_cache_gb": -1}, "at least 0"),
    ],
)
def test_bad_cache_settings_are_refused(tiny_model, settings, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny_model, device="cpu", **settings)
