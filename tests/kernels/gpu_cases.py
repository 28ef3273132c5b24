"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter.

Triton reads TRITON_INTERPRET at import, so test_gpu.py runs this file in a process of its own.
"""

from contextlib import nullcontext

import pytest
import torch
import triton
from torch.testing import assert_close

from replica.worker.device import heads_of
from replica.worker.runner import Worker
from tests.replica.test_speculation import FEW, eager
from tests.support.batches import attention, batch_of
from tests.support.engines import Harness, logits_through_engine, prompt_of, spec_of
from tests.support.models import reference_logits, save_model
from tests.support.triton_checks import checked_interpreter
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import PAGE, Heads
from warmroute_kernels.reference import ReferenceKernels

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = "cpu" if INTERPRETED else "cuda"
RAGGED = [(0, 1), (0, 37), (15, 16), (16, 17), (120, 140), (200, 201)]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs the interpreter's checks")


@pytest.fixture(autouse=True)
def loaded():
    with checked_interpreter() if INTERPRETED else nullcontext() as counts:
        yield counts


def compare(heads, dtype, spans, window=0, first_page=0):
    got = attention(
        GpuKernels(heads, dtype, dtype, DEVICE), heads, spans, window, first_page, dtype
    )
    expected = attention(ReferenceKernels(heads, dtype, dtype), heads, spans, window, 0, dtype)
    assert_close(got.cpu(), expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (Heads(9, 3, 64), torch.bfloat16),
        (Heads(2, 2, 128), torch.float16),
        (Heads(7, 1, 80), torch.float32),
        (Heads(20, 1, 8), torch.float32),
    ],
    ids=str,
)
def test_attention_matches_the_reference(heads, dtype, window):
    compare(heads, dtype, RAGGED, window)


@interpreted
def test_a_page_past_two_to_the_31_elements():
    compare(Heads(1, 1, 64), torch.float16, [(20, 30)], first_page=2**31 // (PAGE * 64) + 1)


@interpreted
def test_decode_reads_each_key_once_and_the_bounds_check_works(loaded):
    heads = Heads(8, 2, 16)
    kernels = GpuKernels(heads, torch.float32, torch.float32)
    cache, qkv = kernels.new_cache(8).normal_(), torch.randn(1, 12 * 16)
    tables = torch.arange(8)[None].numpy()
    kernels.attend(qkv, cache, kernels.plan(batch_of([(99, 100)], tables)), 0)
    assert loaded[cache.data_ptr()] == 100 * cache[0, 0, 0].nbytes
    with pytest.raises(triton.TritonError, match="access to bytes"):
        kernels.attend(qkv, cache, kernels.plan(batch_of([(99, 100)], tables + 4)), 0)


@pytest.mark.parametrize(
    ("family", "config"), [("qwen3", {}), ("mistral", {"sliding_window": 21})], ids=str
)
def test_the_whole_engine_matches_transformers_cold_and_cached(tmp_path, family, config):
    folder = save_model(tmp_path, family, **config)
    spec = spec_of(folder, kv_cache_tokens=256, max_num_batched_tokens=30, max_step_ms=1e6)
    kernels, prompt = (
        GpuKernels(heads_of(spec), torch.float32, torch.float32, DEVICE),
        prompt_of(64),
    )
    tokens, logits = logits_through_engine(spec, kernels, prompt, 4)
    expected = reference_logits(folder, tokens)
    assert_close(logits, expected, atol=1e-3, rtol=0)

    harness = Harness(spec, Worker(spec, kernels))
    names = [harness.add(prompt, max_tokens=3, logprobs=0) for _ in range(2)]
    harness.drain()
    assert harness.cached(names[1]) == 63
    for name in names:
        got = [entry.logprob for out in harness.outputs[name, 0] for entry in out.logprobs]
        assert got == pytest.approx(expected[63:66].log_softmax(-1).amax(-1), abs=1e-3)


def test_speculation_keeps_the_tokens_of_plain_decoding(tmp_path):
    model = save_model(tmp_path)
    spec = spec_of(model, kv_cache_tokens=128)
    drafting = eager(spec, GpuKernels(heads_of(spec), torch.float32, torch.float32, DEVICE))
    plain = Harness(spec_of(model, speculative_tokens=0))
    for side in drafting, plain:
        side.add([7, 8, 9] * 4, **FEW | {"max_tokens": 14})
        side.drain()
    assert drafting.tokens("0") == plain.tokens("0")
    assert drafting.engine.totals().speculated
