"""The bfloat16 kernels: on the instructions that this processor has, and the rest by emulation."""

import math
import struct
from fractions import Fraction

import numba
import numpy as np
import pytest
import torch
from numba.extending import intrinsic
from torch.testing import assert_close

from benchmarks.batches import attention
from tests.unit.kernels.test_cpu import HEADS, RAGGED, linear, random, reference
from warmroute_kernels.cpu import arithmetic
from warmroute_kernels.cpu.arithmetic import INSTRUCTIONS, choose_dot, has_instruction
from warmroute_kernels.cpu.kernels import CpuKernels
from warmroute_kernels.cpu.simd import amx
from warmroute_kernels.cpu.simd.bfloat16 import Dot
from warmroute_kernels.cpu.simd.vector import at, emit_store
from warmroute_kernels.interface import Heads


def case(instruction):
    """Of the emulations only AMX's is quick to compile, since it has one tile for all heights."""
    dot = Dot(instruction, emulated=not has_instruction(instruction))
    slow = dot.emulated and instruction != "tdpbf16ps"
    return pytest.param(dot, id=str(dot), marks=[pytest.mark.slow] * slow)


@pytest.fixture(params=[case(instruction) for instruction in INSTRUCTIONS])
def dot(request):
    return request.param


def cpu(dot, heads=HEADS, threads=2):
    return CpuKernels(heads, torch.bfloat16, threads, dot=dot)


def test_linear_matches_the_reference_on_rounded_activations(dot):
    for out_features, in_features in (1, 1), (64, 64), (101, 37), (40, 900):
        weight, bias = random(out_features, in_features).bfloat16(), random(out_features)
        for rows in *range(1, 10), 16, 17, 32, 33, 211:
            x = random(rows, in_features)
            expected = linear(reference(), x.bfloat16(), weight, bias)
            assert_close(linear(cpu(dot), x, weight, bias), expected, atol=5e-4, rtol=1e-5)


def test_linear_is_batch_invariant_and_keeps_a_nan_to_its_row(dot):
    weight, x = random(70, 900).bfloat16(), random(211, 900)
    x[0, 5], x[1, 899] = torch.tensor(-1).int().view(torch.float32), torch.inf
    whole = linear(cpu(dot), x, weight)
    assert whole[0].isnan().all()
    assert whole.isfinite().any(1).tolist() == [False] * 2 + [True] * 209
    for rows, threads in (1, 1), (2, 2), (7, 1), (17, 2), (100, 1):
        assert torch.equal(linear(cpu(dot, threads=threads), x[-rows:], weight), whole[-rows:])


class Dirty(CpuKernels):
    def new_cache(self, pages, layers=1):
        cache = super().new_cache(pages)
        cache.view(np.uint8)[:] = 255  # NaN
        return cache


@pytest.mark.parametrize(
    ("heads", "window"),
    [(HEADS, 0), (Heads(2, 2, 2), 1), (Heads(7, 1, 80), 20), (Heads(40, 1, 22), 300)],
    ids=str,
)
def test_attention_matches_the_reference_whatever_the_pages_held(dot, heads, window):
    got = attention(Dirty(heads, torch.bfloat16, 2, dot=dot), heads, RAGGED, window)
    expected = attention(reference(heads, torch.bfloat16), heads, RAGGED, window)
    assert_close(got, expected, atol=0.02, rtol=0)
    assert (got - expected).abs().mean() < 1e-3


@pytest.mark.parametrize("window", [0, 20])
def test_attention_has_the_same_bits_however_it_is_chunked_or_shared(dot, window):
    heads = Heads(3, 1, 64)
    whole = attention(cpu(dot, heads), heads, [(0, 300)], window)
    for begin, end in (0, 1), (3, 40), (255, 256), (256, 257), (250, 291), (298, 299):
        spans, sharing = [(begin, end), (280, 281)], [([0, 1], 256)] * (begin >= 256)
        part = attention(cpu(dot, heads, threads=1), heads, spans, window, sharing=sharing)
        assert torch.equal(part[: end - begin], whole[begin:end])


def float32(x, to_odd=False):
    """Round a fraction to 24 bits, and flush a subnormal result."""
    unit = Fraction(2) ** (math.frexp(x)[1] - 24)
    units = abs(x) / unit
    rounded = unit * (int(units) | (units.denominator > 1) if to_odd else round(units))
    return 0 if rounded < 2**-126 else rounded if x > 0 else -rounded


def documented_sum(instruction, products):
    """The pseudocode of Intel's and Arm's manuals, in exact arithmetic."""
    total = 0
    for tile in products.reshape(-1, 16, 2):
        evens = odds = 0
        for even, odd in tile:
            if instruction == "vdpbf16ps":
                total = float32(float32(total + odd) + even)
            elif instruction == "bfdot":
                total = float32(total + float32(float32(even) + float32(odd), True), True)
            else:
                evens, odds = float32(evens + even), float32(odds + odd)
        total = float32(total + float32(evens + odds))
    return float(total)


def test_the_instruction_and_its_emulation_round_as_documented(dot):
    scales = torch.tensor([[1], [1], [1e-19], [3e-19]])  # some products are subnormal
    x, weight = (random(4, 96).roll(n, 1) ** 3 * scales for n in (0, 1))
    x[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties
    a, b = (np.vectorize(Fraction)(t.bfloat16().double().numpy()) for t in (x, weight))
    expected = [[documented_sum(dot.instruction, row * column) for column in b] for row in a]
    for form in {dot, dot._replace(emulated=True)}:
        assert linear(cpu(form), x, weight.bfloat16()).tolist() == expected, form


def test_amx_registers_have_the_shapes_that_their_products_need():
    @intrinsic
    def store_configuration(_, target, rows, depth):
        def generate(context, builder, _, arguments):
            emit_store(builder, arguments[0], amx.emit_configuration(builder, *arguments[1:]))

        return numba.void(target, rows, depth), generate

    fill = numba.njit(lambda config, rows, depth: store_configuration(at(config, 0), rows, depth))
    for rows, depth, top, bottom in (
        (1, 16, 1, 1),
        (16, 8, 16, 16),
        (17, 1, 16, 1),
        (32, 16, 16, 16),
    ):
        fill(config := np.ones(64, np.uint8), rows, depth)
        # Palette 1, then each register's bytes in a row, then its rows. The rest is reserved.
        widths = 64, 64, 64, 64, 4 * depth, 4 * depth, 64, 64
        heights = top, top, bottom, bottom, top, bottom, depth, depth
        assert config.tobytes() == struct.pack("<B15x8H16x8B8x", 1, *widths, *heights)


def test_auto_takes_only_promoted_instructions_and_amx_only_if_linux_grants_it(monkeypatch):
    monkeypatch.delenv(arithmetic.OVERRIDE, raising=False)
    monkeypatch.setattr(arithmetic, "FEATURES", {"+avx512bf16", "+amx-bf16"})
    monkeypatch.setattr(arithmetic, "_request_tiles", lambda: True)
    for name, (feature, _) in INSTRUCTIONS.items():
        monkeypatch.setitem(INSTRUCTIONS, name, (feature, False))
    assert (choose_dot(required=False), choose_dot(required=True)) == (None, ("tdpbf16ps", False))
    monkeypatch.setitem(INSTRUCTIONS, "vdpbf16ps", ("+avx512bf16", True))
    assert choose_dot(required=False) is None, "on Intel's cores it is slower than float32"
    monkeypatch.setattr(arithmetic, "FEATURES", arithmetic.FEATURES | {"+sse4a"})
    assert choose_dot(required=False) == ("vdpbf16ps", False)
    monkeypatch.setattr(arithmetic, "_request_tiles", lambda: False)
    assert choose_dot(required=True) == ("vdpbf16ps", False)
