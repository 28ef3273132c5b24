"""The Numba kernels agree with the reference, and with themselves to the last bit."""

from itertools import product

import numba
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.batches import attention, batch_of
from warmroute_kernels.cpu.attention.query_tiles import split_into_query_tiles
from warmroute_kernels.cpu.kernels import CpuKernels
from warmroute_kernels.cpu.simd.vector import WIDTH, at, load, scatter
from warmroute_kernels.interface import GELU_TANH, SILU, Activation, Heads, SamplingRow
from warmroute_kernels.reference import ReferenceKernels

HEADS = Heads(9, 3, 64)
RAGGED = [(0, 1), (0, 37), (15, 16), (16, 17), (250, 270), (600, 601), (511, 513)]


def cpu(heads=HEADS, kv_dtype=torch.float32, threads=2, quantized=False):
    return CpuKernels(heads, kv_dtype, threads, quantized)


def reference(heads=HEADS, kv_dtype=torch.float32):
    return ReferenceKernels(heads, torch.float32, kv_dtype)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def linear(kernels, x, weight, bias=None):
    return kernels.to_torch(kernels.linear(kernels.from_torch(x), kernels.pack(weight, bias)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("out_features", "in_features"), [(1, 1), (64, 64), (101, 37), (200, 1900)]
)
def test_linear_matches_the_reference(dtype, out_features, in_features):
    weight, bias = random(out_features, in_features).to(dtype), random(out_features).to(dtype)
    for rows in *range(1, 10), 17, 211:
        x = random(rows, in_features)
        expected = linear(reference(), x, weight, bias)
        assert_close(linear(cpu(), x, weight, bias), expected, atol=5e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("out_features", "in_features"), [(1, 1), (64, 64), (101, 37), (200, 1900)]
)
def test_int8_is_close_to_the_reference(out_features, in_features):
    weight, bias = random(out_features, in_features), random(out_features)
    for rows in *range(1, 10), 211:
        x = random(rows, in_features) * torch.logspace(-3, 3, rows)[:, None]
        error = linear(cpu(quantized=True), x, weight, bias) - linear(reference(), x, weight, bias)
        assert (error.abs() < 0.05 * x.norm(dim=1, keepdim=True)).all()


def test_int8_is_exact_for_representable_values():
    """Uses the largest possible products, which must not saturate a 16-bit sum."""
    weight, x = random(40, 128).sign() * 127, random(9, 128).sign() * 127
    weight[0], x[0], x[1] = 127, 127, -127
    assert_close(linear(cpu(quantized=True), x, weight), x @ weight.T, rtol=1e-6, atol=0)


def test_int8_propagates_nan_and_inf_to_their_own_row_only():
    x = random(3, 100)
    x[0, 70], x[1, 3] = float("nan"), float("inf")
    finite = linear(cpu(quantized=True), x, random(5, 100)).isfinite()
    assert finite.tolist() == [[False] * 5, [False] * 5, [True] * 5]


@pytest.mark.parametrize("quantized", [False, True])
def test_linear_is_batch_invariant(quantized):
    weight, x = random(200, 1900).bfloat16(), random(211, 1900)
    whole = linear(cpu(quantized=quantized), x, weight)
    for rows, threads in (1, 1), (2, 2), (3, 1), (7, 2), (100, 1):
        part = linear(cpu(threads=threads, quantized=quantized), x[-rows:], weight)
        assert torch.equal(part, whole[-rows:])


@pytest.mark.parametrize("window", [0, 1, 20, 300])
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "heads",
    [HEADS, Heads(2, 2, 2), Heads(7, 1, 80), Heads(4, 4, 128), Heads(32, 1, 22), Heads(4, 2, 256)],
    ids=str,
)
def test_attention_matches_the_reference(heads, kv_dtype, window):
    got = attention(cpu(heads, kv_dtype), heads, RAGGED, window)
    expected = attention(reference(heads, kv_dtype), heads, RAGGED, window)
    assert_close(got, expected, atol=1e-5 if kv_dtype == torch.float32 else 2e-3, rtol=0)


def scoring(kernels, sinks=None, **options):
    return options | {"sinks": None if sinks is None else kernels.constant(sinks)}


SINKS = torch.tensor([-200, -5, -1, 0, 1, 3, 5, 8, 200])  # from negligible to all that counts


@pytest.mark.parametrize(("window", "kv_group"), [(0, 0), (20, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.3},
        {"softcap": 1.5},
        {"sinks": SINKS},
        {"scale": 1, "softcap": 9, "sinks": SINKS},
    ],
    ids=", ".join,
)
def test_a_scale_a_soft_cap_and_sinks_match_the_reference(options, window, kv_group):
    got, expected = (
        attention(k, HEADS, RAGGED, window, kv_group=kv_group, **scoring(k, **options))
        for k in (cpu(), reference())
    )
    assert_close(got, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("window", "options"), [(0, {}), (20, {}), (300, {}), (20, {"softcap": 2, "sinks": SINKS})]
)
def test_attention_has_the_same_bits_however_it_is_chunked(window, options):
    options = scoring(cpu(), **options)
    whole = attention(cpu(), HEADS, [(0, 600)], window, **options)
    for begin, end in (0, 1), (3, 40), (255, 256), (256, 257), (250, 530), (599, 600):
        part = attention(cpu(threads=1), HEADS, [(begin, end), (5, 9)], window, **options)
        assert torch.equal(part[: end - begin], whole[begin:end])


@pytest.mark.parametrize("window", [0, 20, 300])
def test_a_shared_prefix_is_read_together_and_changes_no_bits(window):
    spans = [(600, 601), (530, 533), (700, 701), (300, 301), (256, 257), (100, 101), (900, 907)]
    spans += [(640 + n, 641 + n) for n in range(9)]
    tables = np.arange(len(spans) * 57).reshape(-1, 57)
    tables[:6, :16], tables[:3, :33], tables[7:, :40] = (
        tables[0, :16],
        tables[0, :33],
        tables[6, :40],
    )
    kernels, batch = cpu(), batch_of(spans, tables)
    cache, qkv = kernels.new_cache(tables.size)[0], random(len(batch.slot_mapping), 960).numpy()
    cache[:] = random(*cache.shape)
    plan = kernels.plan(batch)
    assert {256, 512} <= set(split_into_query_tiles(batch, HEADS)[1][2::3])
    together = kernels.attend(qkv, cache, plan, window)
    for span, table, start, end in zip(spans, tables, batch.starts, batch.starts[1:], strict=False):
        alone = kernels.attend(
            qkv[start:end], cache, kernels.plan(batch_of([span], [table])), window
        )
        assert np.array_equal(together[start:end], alone)


@pytest.mark.parametrize(("size", "rotary_dim"), [(256, 64), (32, 6)])
@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16, torch.int8])
def test_partial_rope_matches_the_reference(size, rotary_dim, kv_dtype):
    heads, batch = Heads(4, 2, size), batch_of([(0, 20)], np.array([[1, 0]]))

    def run(kernels):
        cache, plan = kernels.new_cache(2)[0], kernels.plan(batch)
        rotations = kernels.from_torch(random(20, rotary_dim).cos())
        qkv, queries = (kernels.from_torch(random(20, n * size)) for n in (8, 4))
        kernels.rope_write(qkv, rotations, cache, plan)
        kernels.rope_write(queries, rotations, None, plan)
        return [kernels.to_torch(x) for x in (qkv, queries, kernels.attend(qkv, cache, plan, 0))]

    got, expected = run(cpu(heads, kv_dtype)), run(reference(heads, kv_dtype))
    assert_close(got[:2], expected[:2])
    assert_close(got[2], expected[2], atol=1e-5 if kv_dtype == torch.float32 else 5e-3, rtol=0)


def test_attention_ignores_stale_page_contents():
    class Dirty(CpuKernels):
        def new_cache(self, pages, layers=1):
            return np.full_like(super().new_cache(pages), np.nan)

    got = attention(Dirty(HEADS, torch.float32, 2), HEADS, RAGGED)
    assert torch.equal(got, attention(cpu(), HEADS, RAGGED))


def test_a_token_without_a_slot_is_not_stored():
    kernels, batch = cpu(), batch_of([(0, 3)], np.array([[0]]))
    batch.slot_mapping[:] = -1
    cache = kernels.new_cache(1)[0]
    kernels.rope_write(random(3, 960).numpy(), random(3, 64).numpy(), cache, kernels.plan(batch))
    assert not cache.any()


def test_a_value_too_large_for_float16_stays_finite():
    kernels = cpu(kv_dtype=torch.float16)
    cache, plan = kernels.new_cache(1)[0], kernels.plan(batch_of([(0, 1)], np.array([[0]])))
    qkv = np.full((1, 960), 1e6, np.float32)
    kernels.rope_write(qkv, random(1, 64).numpy(), cache, plan)
    assert (kernels.attend(qkv, cache, plan, 0) == 65504).all()


def test_float16_is_converted_as_numpy_does_it():
    """On any processor, since replicas copy each other's pages."""

    @numba.njit
    def convert(source, target):
        for start in range(0, len(source), WIDTH):
            scatter(at(target, start), 1, load(at(source, start)))
        return target

    halves = np.arange(1 << 16, dtype=np.uint16)
    exact = halves.view(np.float16).astype(np.float32)
    np.testing.assert_array_equal(convert(halves, np.empty_like(exact)), exact)
    finite = np.sort(exact[np.isfinite(exact)])
    ties = (finite + np.roll(finite, 1)) / 2
    floats = np.concatenate([finite, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
    narrowed = convert(floats, np.empty(len(floats), np.uint16))
    assert np.array_equal(narrowed, floats.astype(np.float16).view(np.uint16))


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("width", [2, 16, 50, 576])
def test_norms_and_activation_match_the_reference(tokens, width):
    def run(kernels):
        residual, qkv = (kernels.from_torch(random(tokens, n * width)) for n in (1, 4))
        delta, scale = kernels.from_torch(random(tokens, width) ** 2), random(3, width)
        normed = kernels.add_norm(residual, delta, kernels.from_torch(scale[0]), 1e-5)
        kernels.norm_heads(qkv, kernels.from_torch(scale), 1e-5)
        gated = kernels.act_mul(kernels.from_torch(50 * random(tokens, 2 * width)))
        return [kernels.to_torch(x) for x in (residual, normed, qkv, gated)]

    heads = Heads(2, 1, width)
    assert_close(run(cpu(heads)), run(reference(heads)))


@pytest.mark.parametrize("width", [2, 50])
def test_add_norm_weighs_the_residual_and_the_delta(width):
    def run(kernels):
        residual, delta = map(kernels.from_torch, random(2, 7, width))
        normed = kernels.add_norm(residual, delta, kernels.constant(random(width)), 1e-5, (0.7, -3))
        return [kernels.to_torch(x) for x in (residual, normed)]

    assert_close(run(cpu()), run(reference()))


@pytest.mark.parametrize("activation", [SILU, GELU_TANH, Activation(1.702, 0, 7, 1)])
@pytest.mark.parametrize("width", [2, 50])
def test_each_activation_matches_the_reference(activation, width):
    values = random(7, 4 * width) * torch.logspace(-3, 3, 7)[:, None]
    values[3, 0] = values[4, width] = torch.nan

    def run(kernels):
        gates, wide = kernels.from_torch(values[:, :width]), kernels.from_torch(values)
        halves = kernels.act_mul(kernels.from_torch(values[:, : 2 * width]), activation)
        sliced = kernels.act_mul(gates, activation, wide[:, 2 * width : 3 * width])
        return [kernels.to_torch(x) for x in (halves, sliced)]

    assert_close(run(cpu()), run(reference()), equal_nan=True)


@pytest.mark.parametrize(("width", "gate_width"), [(2, 2), (50, 50), (50, 1)])
@pytest.mark.parametrize(("silu", "add"), [(False, True), (True, False)])
def test_gate_matches_the_reference(width, gate_width, silu, add):
    values = random(7, 60) * torch.logspace(-3, 3, 7)[:, None]
    values[3, 5] = torch.nan

    def run(kernels):
        x, addend = map(kernels.from_torch, random(2, 7, width))
        gates = kernels.from_torch(values)[:, 5 : 5 + gate_width]
        kernels.gate(x, gates, silu, addend if add else None)
        return kernels.to_torch(x)

    assert_close(run(cpu()), run(reference()), equal_nan=True)


def test_logits_are_soft_capped():
    logits = random(5, 53) * torch.logspace(-3, 5, 5)[:, None]
    logits[0, [0, 1, 2, 50, 51, 52]] = torch.tensor([torch.inf, -torch.inf, torch.nan]).repeat(2)
    got = cpu().to_torch(logits.numpy(), softcap=30)
    assert_close(got, 30 * torch.tanh(logits / 30), equal_nan=True)


def test_argmax_matches_the_reference():
    rows = random(5, 1000).round()
    assert torch.equal(cpu().argmax(rows), reference().argmax(rows))


@pytest.mark.parametrize("vocab", [1, 7, 256, 3001])
@pytest.mark.parametrize("ties", [False, True])
def test_sampling_matches_the_reference(vocab, ties):
    params = list(product((1e-4, 0.7, 2), (1, 5, 300, vocab), (0, 0.43, 0.91, 1), (0, 0.1, 1)))
    logits, uniforms = (
        3 * random(2 * len(params), vocab),
        np.random.default_rng(0).random(len(params)),
    )
    logits[:, 1::3] = -torch.inf
    logits = logits.round() if ties else logits
    draws = np.array(
        [
            SamplingRow(2 * row, temperature, min(k, vocab), p, min_p, uniforms[row])
            for row, (temperature, k, p, min_p) in enumerate(params)
        ]
    )
    assert torch.equal(cpu().draw(logits.clone(), draws), reference().draw(logits, draws))
