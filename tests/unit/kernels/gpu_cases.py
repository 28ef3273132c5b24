"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter.

Triton reads TRITON_INTERPRET at import, so test_gpu.py runs this file in a process of its own.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import triton
from torch.testing import assert_close

from benchmarks.batches import attention, batch_of, shared_tables
from benchmarks.gpu.checks import kernel_checks
from replica.protocol.steps import NO_TOKEN
from tests.support.gpu.fake_cuda import interpreted_gpu
from tests.unit.replica.worker.test_sampler import expected_token, mixed, sample
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import PAGE_SIZE, Heads

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
interpreted = pytest.mark.skipif(not INTERPRETED, reason="needs the interpreter's checks")


@pytest.fixture(autouse=True)
def loaded():
    with interpreted_gpu() if INTERPRETED else nullcontext() as counts:
        yield counts


def gpu(heads, dtype=torch.float16, **options):
    return GpuKernels(heads, dtype, dtype, DEVICE, **options)


@pytest.mark.parametrize(
    ("heads", "dtype", "window"),
    [
        (Heads(6, 2, 64), torch.bfloat16, 0),
        (Heads(2, 2, 96), torch.float16, 20),
        (Heads(4, 1, 128), torch.bfloat16, 300),
        (Heads(2, 1, 256), torch.float16, 0),
        (Heads(20, 1, 8), torch.float32, 77),
    ],
    ids=str,
)
def test_attention_matches_the_reference(heads, dtype, window, monkeypatch):
    if INTERPRETED and heads.size > 64:  # or filling the cache would take most of the time
        monkeypatch.setattr("warmroute_kernels.gpu.kernels._ELEMENTS_PER_PROGRAM", 1 << 16)
    kind = kernel_checks.FewPrograms if window else GpuKernels
    kernel_checks.check_attention(kind(heads, dtype, dtype, DEVICE), window)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [50, 2500])
def test_the_fused_operations_match_the_reference(dtype, width):
    kernel_checks.check_rows(gpu(Heads(6, 2, 96), dtype), width)


@pytest.mark.parametrize(
    ("heads", "kv_dtype"),
    [(Heads(2, 1, 24), torch.int8), (Heads(2, 2, 96), torch.int4), (Heads(2, 1, 24), torch.int4)],
    ids=str,
)
def test_attention_on_quantized_pages_matches_the_reference(heads, kv_dtype):
    kernels, spans = GpuKernels(heads, torch.float32, kv_dtype, DEVICE), [(0, 70), (300, 301)]
    got, expected = (
        attention(side, heads, spans) for side in (kernels, kernel_checks.reference_for(kernels))
    )
    assert (got - expected).abs().quantile(0.9) < 1e-5  # a few values round to another code


@pytest.mark.parametrize("kv_dtype", [torch.int8, torch.int4], ids=str)
def test_quantized_pages_match_the_reference_bit_for_bit(kv_dtype):
    kernel_checks.check_codes(GpuKernels(Heads(2, 2, 128), torch.bfloat16, kv_dtype, DEVICE), 100)


@pytest.mark.parametrize(("dtype", "group"), [(torch.float16, 32), (torch.bfloat16, 256)], ids=str)
def test_awq_matches_the_reference(dtype, group):
    kernel_checks.check_awq(gpu(Heads(1, 1, 16), dtype), 40, 512, group)


@pytest.mark.parametrize("vocab", [7, 9000])
def test_logit_edits_and_sampling_match_the_reference(vocab):
    kernel_checks.check_edits(gpu(Heads(1, 1, 16)), vocab)
    kernel_checks.check_draws(gpu(Heads(1, 1, 16)), vocab)


def test_the_sampler_matches_transformers_and_survives_logits_that_are_not_finite():
    logits, sequences = mixed(60)
    expected = list(map(expected_token, logits, sequences))
    logits[::6, 7], logits[1::6, 7] = torch.nan, torch.inf
    tokens, _ = sample(gpu(Heads(1, 1, 16)), logits, sequences)
    assert tokens == [NO_TOKEN if row % 6 < 2 else token for row, token in enumerate(expected)]


@interpreted
def test_page_offsets_do_not_overflow_int32():
    heads, spans = Heads(1, 1, 64), [(20, 30), (0, 40)]
    far = attention(gpu(heads), heads, spans, first_page=2**31 // (PAGE_SIZE * 64) + 1)
    assert_close(
        far, attention(kernel_checks.reference_for(gpu(heads)), heads, spans), atol=3e-3, rtol=0
    )


def tokens_read(loaded, kernels, lengths, tables, window=0):
    """Decode once. Return the KV tokens loaded, the query bytes loaded, and the plan."""
    heads = kernels.heads
    cache = kernels.new_cache(tables.max() + 1)[0].normal_()
    qkv = torch.randn(len(lengths), (heads.query + 2 * heads.kv) * heads.size).half()
    plan = kernels.plan(batch_of([(n - 1, n) for n in lengths], tables))
    loaded.clear()
    kernels.attend(qkv, cache, plan, window)
    return loaded[cache.data_ptr()] / (kernels.page_bytes / PAGE_SIZE), loaded[qkv.data_ptr()], plan


@interpreted
def test_decode_loads_each_key_once_per_kv_head_and_each_query_once(loaded):
    kernels, lengths = gpu(Heads(8, 2, 16)), [1, 100, 17, 255]
    tokens, query_bytes, _ = tokens_read(loaded, kernels, lengths, shared_tables(lengths))
    assert (tokens, query_bytes) == (sum(lengths), 4 * 8 * 16 * 2)


@interpreted
@pytest.mark.parametrize(("window", "expected_tokens"), [(0, 1500), (700, 700)])
def test_split_kv_still_reads_each_key_once(loaded, window, expected_tokens):
    kernels = gpu(Heads(8, 2, 16))
    tokens, _, plan = tokens_read(loaded, kernels, [1500], shared_tables([1500]), window)
    assert tokens == expected_tokens
    assert plan.programs[0] >= 8


@interpreted
def test_cascade_reads_each_shared_prefix_once(loaded):
    lengths = [660, 700, 650, 641, 900, 830, 810, 300]
    tables = shared_tables(lengths, ([0, 1, 2, 3], 640), ([4, 5, 6], 800))
    plain, cascade = (gpu(Heads(4, 1, 16), cascade=on) for on in (False, True))
    assert tokens_read(loaded, plain, lengths, tables)[0] == sum(lengths)
    assert tokens_read(loaded, cascade, lengths, tables)[0] == sum(lengths) - 3 * 640 - 2 * 800


@interpreted
def test_the_bounds_check_works():
    kernels = gpu(Heads(1, 1, 16))
    plan = kernels.plan(batch_of([(99, 100)], np.arange(8)[None] + 4))
    with pytest.raises(triton.TritonError, match="access to bytes"):
        kernels.attend(torch.zeros(1, 48).half(), kernels.new_cache(8)[0].zero_(), plan, 0)
