"""The engine on the Triton kernels, with graphs. kernels/test_gpu.py runs it in its own process."""

from contextlib import nullcontext

import pytest
import triton

from benchmarks.gpu.driver import Driver
from tests.replica.test_determinism import PENALTIES
from tests.support.engines import prompt_of, spec_of
from tests.support.fake_cuda import interpreted_gpu
from tests.support.models import reference_logits, save_model

SMALL = {"kv_cache_tokens": 512, "max_num_batched_tokens": 32, "max_num_seqs": 3}


@pytest.fixture(autouse=True)
def card():
    with interpreted_gpu() if triton.knobs.runtime.interpret else nullcontext():
        yield


def on(device, folder, **settings):
    return Driver(spec_of(folder, device=device, max_step_ms=1e6, **SMALL | settings))


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [("qwen3", {}, {}), ("mistral", {"sliding_window": 21}, {"enforce_eager": True})],
    ids=str,
)
def test_logprobs_match_transformers_cold_and_cached(tmp_path, family, config, settings):
    folder, prompt = save_model(tmp_path, family, **config), prompt_of(64)
    driver = on("cuda", folder, **settings)
    for cached, scored in (0, 0), (63, None):
        name = driver.add(prompt, max_tokens=3, logprobs=0, prompt_logprobs=scored)
        driver.drain()
        outputs, tokens = driver.outputs[name], prompt + driver.tokens(name)
        entries = [*outputs[0].prompt_logprobs, *(e for out in outputs for e in out.logprobs)]
        expected = reference_logits(folder, tokens).log_softmax(-1)[range(66), tokens[1:]]
        assert (outputs[0].cached_tokens, len(entries)) == (cached, 66 - cached)
        assert [entry.logprob for entry in entries] == pytest.approx(expected[cached:], abs=1e-3)


def test_drafts_in_overlapped_steps_keep_the_tokens_of_plain_decoding(tmp_path):
    """A draft that holds in part moves the next step, which is by then on the device."""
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
