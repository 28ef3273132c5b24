"""The Numba kernels on other threading layers and other processors."""

import platform

import pytest

from tests.support.children import run_pytest

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 chips")


@pytest.mark.slow
def test_on_the_workqueue_layer():
    run_pytest("tests/unit/kernels/test_cpu.py", NUMBA_THREADING_LAYER="workqueue")


@on_x86
@pytest.mark.slow
def test_with_avx2():
    run_pytest("tests/unit/kernels/test_cpu.py", **AVX2)


@on_x86
@pytest.mark.slow
def test_without_float16_instructions():
    old = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2,-f16c"}
    run_pytest("tests/unit/kernels/test_cpu.py", **old)
