"""The CPU kernels' machine code for each instruction set, whichever this machine has."""

import re
from typing import NamedTuple

import pytest

from tests.support.cpu_assembly import Target, assembly_for, inner_loops

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"


class Case(NamedTuple):
    target: Target
    # Multiply-add instructions in one iteration of the microkernel with the most rows.
    float_fmas: int
    int8_fmas: int


CASES = {
    "AVX2": Case(Target(X86, "znver3", AVX2), 12, 8),
    "AVX-512": Case(Target(X86, "skylake-avx512", AVX512), 16, 16),
    "AVX-512 VNNI": Case(Target(X86, "znver4", AVX512 + ",+avx512vnni"), 16, 12),
    "NEON": Case(Target(ARM, "apple-m1", "+neon,+dotprod"), 24, 16),
}
MULTIPLY_ADD = r"^(vfmadd\d+ps|fmla|vpdpbusd|vpmaddubsw|sdot)\b"
VECTOR = r"(%[xyz]mm|\b[qv])\d"


def matching(loop, *patterns):
    return [line for line in loop if all(re.search(pattern, line) for pattern in patterns)]


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def kernels(case):
    return assembly_for(case.target)


def loops_of(texts):
    return [loop for text in texts for loop in inner_loops(text)]


def test_microkernels_keep_their_vectors_in_registers(case, kernels):
    for name in kernels.keys() - {"rowwise"}:
        tiles = [loop for loop in loops_of(kernels[name]) if matching(loop, "^(prefetch|prfm)")]
        assert not [line for tile in tiles for line in matching(tile, VECTOR, "Spill|Reload")], name
        tallest = max(len(matching(tile, MULTIPLY_ADD)) for tile in tiles)
        assert tallest == (case.int8_fmas if name == "matmul int8" else case.float_fmas), name


def test_no_loop_of_vector_arithmetic_spills(kernels):
    """Reloads from the stack are allowed: `exp` has more constants than AVX2 has registers."""
    for name, texts in kernels.items():
        loops = [loop for loop in loops_of(texts) if matching(loop, MULTIPLY_ADD)]
        assert loops, name
        assert not [line for loop in loops for line in matching(loop, "Spill")], name


def test_float16_is_converted_in_hardware(kernels):
    assert re.search(r"\t(vcvtph2ps|fcvtl)", "".join(kernels["attention float16"]))
    assert re.search(r"\t(vcvtps2ph|fcvtn)", "".join(kernels["rowwise"]))
