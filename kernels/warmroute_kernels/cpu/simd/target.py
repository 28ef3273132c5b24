"""The processor that Numba compiles for, and the decorators that compile for it."""

import hashlib
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from numba import config, njit
from numba.core.codegen import get_host_cpu_features

_described = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = set(_described.split(","))

# float32 values in one of a tile's vectors: one register with AVX, two with NEON.
LANES = 16 if "+avx512f" in _FEATURES else 8
# Registers that a tile may fill with sums, counted in vectors of LANES.
ACCUMULATORS = 16 if "+avx512f" in _FEATURES else 12
# On an x86 without F16C, LLVM converts float16 by calling a function that Numba does not link.
HAS_FLOAT16 = "-f16c" not in _FEATURES
# The instructions that multiply bytes and sum them in fours.
_VNNI = "+avx512vnni" if LANES == 16 else "+avxvnni"
_BYTE_DOTS = {_VNNI: "vnni", "+avx2": "avx2", "+dotprod": "sdot"}
BYTE_DOT = next((kind for feature, kind in _BYTE_DOTS.items() if feature in _FEATURES), "portable")
if sys.platform == "darwin" and platform.machine() == "arm64":  # where LLVM may list no features
    BYTE_DOT = "sdot"

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

inline = njit(forceinline=True, error_model="numpy")
routine = njit(error_model="numpy")


def versioned(function: Callable[..., None]) -> Callable[..., None]:
    """Mark an entry point, whose compiled code is kept on disk."""
    # Numba's cache notices changes to a function's own file only, not to the files that it calls.
    function.__qualname__ += f"_{_VERSION}"
    return function
