"""The features of the CPU that Numba compiles for, and the JIT decorators."""

import hashlib
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from numba import config, njit
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target

# LLVM does not look for Arm's BF16, so tell Numba. That comes too late if it has compiled before.
_capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
if config.CPU_FEATURES is None and _capabilities.get("bf16"):
    config.CPU_FEATURES = ",".join(filter(None, [get_host_cpu_features(), "+bf16"]))
FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

# float32 lanes in a microkernel's vector: one register with AVX, two with NEON.
LANES = 16 if "+avx512f" in FEATURES else 8
# Accumulator registers available to a microkernel, counted in vectors of LANES.
ACCUMULATORS = 16 if "+avx512f" in FEATURES else 12
# On an x86 without F16C, LLVM converts float16 by calling a function that Numba does not link.
HAS_FLOAT16 = "-f16c" not in FEATURES
# The instruction family for 4-way int8 dot products.
_VNNI = "+avx512vnni" if LANES == 16 else "+avxvnni"
_INT8_DOTS = {_VNNI: "vnni", "+avx2": "avx2", "+dotprod": "sdot"}
INT8_DOT = next((kind for feature, kind in _INT8_DOTS.items() if feature in FEATURES), "portable")
if sys.platform == "darwin" and platform.machine() == "arm64":  # where LLVM may list no features
    INT8_DOT = "sdot"

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

# For functions that only compiled code may call. Wrappers for Python would add to the compile time.
jit = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


def entry_point(function: Callable[..., None]) -> Callable[..., None]:
    """Key a function's on-disk compilation cache by the source of all the CPU kernels."""
    # Numba's cache notices changes to a function's own file only, not to the files that it calls.
    function.__qualname__ += f"_{_SOURCE_HASH}"
    return function
