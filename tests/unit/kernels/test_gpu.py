"""Runs the Triton kernels through the interpreter and the compiler, which catch different bugs."""

import numpy as np
import pytest
import torch

from benchmarks.batches import batch_of
from tests.support.children import run_pytest
from warmroute_kernels.interface import Heads

pytest.importorskip("triton", reason="Triton is for Linux only")

from tests.support.gpu.fake_cuda import fake_cuda
from tests.support.gpu.triton_checks import check_resources, compile_only, on_cards
from warmroute_kernels.gpu.kernels import GpuKernels

INTERPRET = str(int(not torch.cuda.is_available()))


@pytest.mark.slow
def test_the_kernels_match_the_reference():
    run_pytest("tests/unit/kernels/gpu_cases.py", TRITON_INTERPRET=INTERPRET)


@pytest.mark.slow
def test_the_engine_matches_transformers():
    run_pytest("tests/unit/replica/worker/gpu_cases.py", TRITON_INTERPRET=INTERPRET)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "dtype", "window", "softcap", "arch"),
    on_cards(
        ((Heads(9, 3, 64), torch.float16, 0, 0.0), None),
        ((Heads(32, 32, 96), torch.bfloat16, 2047, 0.0), 89),
        ((Heads(32, 1, 128), torch.float16, 4096, 50.0), 90),
        ((Heads(4, 2, 128), torch.float32, 0, 0.0), 89),
    ),
    ids=str,
)
def test_attention_compiles_for_other_shapes(arch, heads, dtype, window, softcap):
    with fake_cuda("meta", arch) as card, compile_only(arch) as compiled:
        kernels = GpuKernels(heads, dtype, dtype, card.device)
        plan = kernels.plan(batch_of([(0, 200), (999, 1000)], np.zeros((2, 64), int)))
        qkv = torch.empty(
            plan.size, (heads.query + 2 * heads.kv) * heads.size, dtype=dtype, device="meta"
        )
        kernels.attend(qkv, kernels.new_cache(100)[0], plan, window, softcap=softcap)
    assert sorted(kernel.name for kernel in compiled.values()) == ["attend", "attend", "merge"]
    for kernel in compiled.values():
        check_resources(kernel, arch, tuned=dtype != torch.float32)
