"""Chooses the instruction that multiplies in bfloat16 on this processor, if any does."""

import ctypes
import os
import sys

from warmroute_kernels.cpu.simd.bfloat16 import Dot
from warmroute_kernels.cpu.simd.target import FEATURES

# The instructions, fastest first, each with its LLVM feature and whether `auto` takes it.
# It takes only what has run on hardware. To promote one, set True on a processor that has it. Keep
# that if the tests pass there, `python -m benchmarks quantization` shows perplexity up by 0.3% at
# most, and `python -m benchmarks engine --against float32` shows a gain.
INSTRUCTIONS = {
    "tdpbf16ps": ("+amx-bf16", False),
    "vdpbf16ps": ("+avx512bf16", True),
    "bfdot": ("+bf16", False),
}
OVERRIDE = "WARMROUTE_BFLOAT16_INSTRUCTION"

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def choose_dot(required: bool) -> Dot | None:
    """The dot product for `cpu_compute_dtype`: `bfloat16` if it is `required`, or else `auto`."""
    if required and (named := os.environ.get(OVERRIDE)):
        if named not in INSTRUCTIONS:
            raise ValueError(f"{OVERRIDE} must be one of {', '.join(INSTRUCTIONS)}, not {named!r}")
        return Dot(named, emulated=not has_instruction(named))
    for instruction, (_, promoted) in INSTRUCTIONS.items():
        if (required or (promoted and _is_faster(instruction))) and has_instruction(instruction):
            return Dot(instruction, emulated=False)
    if required:
        raise ValueError(
            "cpu_compute_dtype is bfloat16, but this processor has neither AVX512-BF16, AMX nor "
            "Arm's BF16: set it to auto, which uses float32 on such a processor"
        )
    return None


def has_instruction(instruction: str) -> bool:
    if INSTRUCTIONS[instruction][0] not in FEATURES:
        return False
    # AMX's kernels use AVX512-BF16 to round, and a hypervisor may hide one without the other.
    return instruction != "tdpbf16ps" or (has_instruction("vdpbf16ps") and _request_tiles())


def _is_faster(instruction: str) -> bool:
    """vdpbf16ps has twice float32's peak on AMD's cores, which alone have SSE4a, and half of it on
    Intel's (by the results of github.com/pigirons/cpufp)."""
    return instruction != "vdpbf16ps" or "+sse4a" in FEATURES


def _request_tiles() -> bool:
    """Linux kills a process that uses AMX without asking. Before 5.16, it always refuses."""
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)
