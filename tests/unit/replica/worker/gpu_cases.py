"""The engine on the Triton kernels, with graphs. kernels/test_gpu.py runs it in its own process."""

from contextlib import nullcontext

import numpy as np
import pytest
import triton

from benchmarks.gpu.driver import Driver
from tests.support.awq import save_awq
from tests.support.constrained import REPEATING, constrained, run
from tests.support.engines import prompt_of, spec_of
from tests.support.families import save_family
from tests.support.gpu.fake_cuda import interpreted_gpu
from tests.support.models import reference_logits, save_model, save_tokenizer
from tests.unit.replica.test_determinism import PENALTIES

WIDE = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32}
SMALL = {"kv_cache_tokens": 512, "max_num_batched_tokens": 32, "max_num_seqs": 3}


@pytest.fixture(autouse=True)
def card():
    with interpreted_gpu() if triton.knobs.runtime.interpret else nullcontext():
        yield


def on(device, folder, **settings):
    return Driver(spec_of(folder, device=device, max_step_ms=1e6, **SMALL | settings))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"num_hidden_layers": 1, "num_experts": 3}),
        ("gemma4_text, like E2B", {}),
        ("gpt_oss", {"num_local_experts": 3}),
    ],
    ids=str,
)
def test_logprobs_match_transformers_cold_and_cached_with_drafts(tmp_path, family, changes):
    """The prompt is three windows long, and ends as the bias makes the output go on."""
    one_head = {"num_attention_heads": 2, "num_key_value_heads": 1}
    folder, prompt = save_family(tmp_path, family, **changes | one_head), prompt_of(58) + [7] * 6
    driver = on("cuda", folder)
    driver.worker._fixed_cost = 1e4
    for cached, prompt_logprobs in (0, 0), (63, None):
        options = {"logprobs": 0, "prompt_logprobs": prompt_logprobs, "logit_bias": {7: 50}}
        name = driver.add(prompt, max_tokens=6, **options)
        driver.drain()
        outputs, tokens = driver.outputs[name], prompt + driver.tokens(name)
        entries = [*outputs[0].prompt_logprobs, *(e for out in outputs for e in out.logprobs)]
        expected = reference_logits(folder, tokens).log_softmax(-1)[range(69), tokens[1:]]
        assert (outputs[0].cached_tokens, len(entries)) == (cached, 69 - cached)
        assert [entry.logprob for entry in entries] == pytest.approx(expected[cached:], abs=1e-3)
    assert driver.engine.counters().accepted_draft_tokens


def test_a_hybrids_logprobs_match_transformers_cold_and_from_snapshots(tmp_path):
    """A stream decodes beside both prompts. The second resumes from the first one's output."""
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1}
    small |= {"linear_num_value_heads": 2, "linear_value_head_dim": 16}
    folder = save_family(tmp_path, "qwen3_5_moe_text", **small)
    driver = on("cuda", folder, kv_cache_tokens=2048)

    def check(name, prompt, cached):
        outputs, tokens = driver.outputs[name], prompt + driver.tokens(name)
        logprobs = reference_logits(folder, tokens).log_softmax(-1)
        expected = logprobs[range(len(tokens) - 1), tokens[1:]][len(prompt) - 1 :]
        got = [entry.logprob for output in outputs for entry in output.logprobs]
        assert (outputs[0].cached_tokens, got) == (cached, pytest.approx(expected, abs=1e-3))
        return tokens

    greedy = {"temperature": 0, "logprobs": 0}
    stream = driver.add([5, 6, 7], max_tokens=9, **greedy)
    first = driver.add(prompt := prompt_of(46), max_tokens=4, **greedy)
    driver.run_until(lambda: len(driver.tokens(first)) == 4)
    longer = check(first, prompt, cached=0) + prompt_of(12)
    second = driver.add(longer, max_tokens=2, **greedy)
    driver.drain()
    check(second, longer, cached=48)
    check(stream, [5, 6, 7], cached=0)


def test_drafts_in_overlapped_steps_keep_the_tokens_of_plain_decoding(tmp_path):
    """A partly accepted draft shifts the positions of the next step, which is already launched."""
    model = save_model(tmp_path, num_hidden_layers=1)
    drafting, plain = on("cuda", model), on("cpu", model, speculative_tokens=0)
    drafting.worker._fixed_cost = 1e4
    requests = [
        {"temperature": 1, "seed": 3, "logit_bias": {7: 20, 8: 18}},
        {"temperature": 0, "logit_bias": {7: 9, 8: 9, 9: 9}},
        {"temperature": 1, "seed": 4, "logit_bias": {7: 21, 8: 20}, **PENALTIES},
    ]
    for side in drafting, plain:
        for options in requests:
            side.add([7, 7, 7, 8] * 3, **options | {"max_tokens": 24})
        side.drain()
    assert [drafting.tokens(name) for name in "012"] == [plain.tokens(name) for name in "012"]
    assert {len(out.tokens) for name in "012" for out in drafting.outputs[name]} >= {1, 2, 8}


def test_a_grammar_with_drafts_in_overlapped_steps(tmp_path):
    pytest.importorskip("llguidance")
    model = save_tokenizer(save_model(tmp_path, num_hidden_layers=1))
    driver, plain = on("cuda", model), spec_of(model, speculative_tokens=0)
    driver.worker._fixed_cost = 1e4
    schema = REPEATING | {"minItems": 4, "maxItems": 4}
    driver.engine.add_request(constrained(driver.spec, schema))
    driver.drain()
    assert driver.tokens("a") == run(plain, constrained(plain, schema)).tokens("a")
    assert driver.engine.counters().accepted_draft_tokens


@pytest.mark.parametrize("kind", ["awq", "gemma"])
def test_beams_from_embeddings_beside_a_stream_match_the_cpu(tmp_path, kind):
    one = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = save_model(tmp_path / "source", "llama" if kind == "awq" else kind, **WIDE | one)
    model = save_awq(model, tmp_path, 32)[0] if kind == "awq" else model
    settings = {"dtype": "float32", "kv_cache_dtype": "int8", "max_num_batched_tokens": 8}
    vectors, answers = np.random.default_rng(0).normal(size=(14, 64)).astype(np.float32), []
    for device in "cuda", "cpu":
        driver = on(device, model, **settings)
        driver.add(vectors.tobytes(), use_beam_search=True, n=2, max_tokens=5)
        driver.add([7, 8, 9], temperature=0, max_tokens=8)
        driver.drain()
        answers.append([driver.tokens(name) for name in "01"])
    assert answers[0] == answers[1]
