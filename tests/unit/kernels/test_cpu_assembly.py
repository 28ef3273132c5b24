"""The CPU kernels' machine code for each instruction set, whichever this machine has."""

import re
from typing import NamedTuple

import pytest

from tests.support.cpu_assembly import Target, assembly_for, inner_loops

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
BF16 = AVX512 + ",+avx512vnni,+avx512bf16"


class Case(NamedTuple):
    target: Target
    # Each kernel, with the multiply-adds in one iteration of its tallest tile, or 0 if it has none.
    kernels: dict[str, int]


# Compiling is slow, so a case has only the kernels that could go wrong in a way of its own. AVX2,
# which has no register to spare, has every kind of tile.
CASES = {
    "AVX2": Case(
        Target(X86, "znver3", AVX2),
        {"matmul bfloat16": 12, "matmul quantized": 12, "matmul int8": 8, "attention float16": 12}
        | {"attention int4": 12, "write float16": 0, "rowwise": 0, "delta_rule": 16}
        | {"lora bfloat16": 12},
    ),
    "AVX-512": Case(Target(X86, "skylake-avx512", AVX512), {"matmul int8": 16, "delta_rule": 8}),
    "AVX-512 VNNI and BF16": Case(
        Target(X86, "znver4", BF16),
        {"matmul bfloat16": 16, "matmul int8": 12, "attention float16": 16}
        | {"matmul vdpbf16ps": 16, "attention vdpbf16ps": 16, "write vdpbf16ps": 0}
        | {"matmul quantized": 18, "lora bfloat16": 16},
    ),
    "AMX": Case(
        Target(X86, "sapphirerapids", BF16 + ",+amx-tile,+amx-bf16"),
        {"matmul tdpbf16ps": 0, "attention tdpbf16ps": 0},
    ),
    "NEON": Case(
        Target(ARM, "neoverse-v1", "+neon,+dotprod,+bf16"),
        {"matmul bfloat16": 24, "matmul int8": 16, "attention float16": 24, "write float16": 0}
        | {"matmul bfdot": 24, "attention bfdot": 24, "write bfdot": 0, "delta_rule": 32},
    ),
}
MULTIPLY_ADD = r"^(vfmadd\d+ps|fmla|vpdpbusd|vpmaddubsw|sdot|vdpbf16ps|bfdot)\b"
VECTOR = r"(%[xyz]mm|\b[qv])\d"
TO_BFLOAT16 = "vcvtneps2bf16|bfcvt"
# The instructions that a kernel must have, by the first words of this that its name has.
INSTRUCTIONS = {
    "attention float16": ["vcvtph2ps|fcvtl"],
    "write float16": ["vcvtps2ph|fcvtn"],
    "write": [TO_BFLOAT16],
    "vdpbf16ps": [TO_BFLOAT16, "vdpbf16ps"],
    "bfdot": [TO_BFLOAT16, "bfdot"],
    "tdpbf16ps": [TO_BFLOAT16, "tdpbf16ps"],
}
AMX_LETTERS = {
    "\tsttilecfg": "?",
    "\tldtilecfg": "!",
    "\ttileloadd": "L",
    "\ttdpbf16ps": "P",
    "\ttilestored": "S",
}


def matching(loop, *patterns):
    return [line for line in loop if all(re.search(pattern, line) for pattern in patterns)]


def marks_of(name):
    """CI compiles for the processors on which no other test runs."""
    return [pytest.mark.slow] + [pytest.mark.long] * (name in ("AVX2", "AVX-512 VNNI and BF16"))


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks_of(name)) for name in CASES])
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def kernels(case):
    return assembly_for(case.target, case.kernels)


def loops_of(texts):
    return [loop for text in texts for loop in inner_loops(text) if matching(loop, MULTIPLY_ADD)]


def test_microkernels_keep_their_vectors_in_registers(case, kernels):
    for name in filter(case.kernels.get, kernels):
        tiles = [loop for loop in loops_of(kernels[name]) if matching(loop, "^(prefetch|prfm)")]
        assert not [line for tile in tiles for line in matching(tile, VECTOR, "Spill|Reload")], name
        assert max(len(matching(tile, MULTIPLY_ADD)) for tile in tiles) == case.kernels[name], name


def test_no_loop_of_vector_arithmetic_spills(kernels):
    """Reloads from the stack are allowed: `exp` has more constants than AVX2 has registers."""
    for name, texts in kernels.items():
        assert not [line for loop in loops_of(texts) for line in matching(loop, "Spill")], name


def test_the_processors_own_instructions_convert_and_multiply(kernels):
    for name, texts in kernels.items():
        text = "".join(texts)
        for pattern in next((p for words, p in INSTRUCTIONS.items() if words in name), []):
            assert re.search(rf"\t({pattern})", text), (name, pattern)
        assert not re.search(r"__(trunc|extend)\w+", text), name  # Numba does not link these


def test_amx_is_configured_and_keeps_its_sums_in_registers(kernels):
    for name in (name for name in kernels if "tdpbf16ps" in name):
        text = "".join(kernels[name])
        used = "".join(map(AMX_LETTERS.get, re.findall("|".join(AMX_LETTERS), text)))
        # The tall tile's step loads two halves of each operand, for four products.
        assert "LLLPPLPP" in used, name
        assert used.count("?") == used.count("!") > 0, name
        products = set(re.findall(r"\ttdpbf16ps\t%tmm(\d), %tmm(\d), %tmm(\d)", text))
        assert sorted(map("".join, products)) == ["640", "652", "741", "753"], name
