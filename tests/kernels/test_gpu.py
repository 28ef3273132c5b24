"""The interpreter and the compiler each catch what the other misses, so kernels face both."""

import numpy as np
import pytest
import torch

from tests.support.batches import batch_of
from tests.support.children import run_pytest
from warmroute_kernels.interface import Heads

pytest.importorskip("triton", reason="Triton is for Linux only")


def test_kernels_and_engine_match_the_reference():
    run_pytest(
        "tests/kernels/gpu_cases.py", TRITON_INTERPRET=str(int(not torch.cuda.is_available()))
    )


@pytest.mark.parametrize("arch", [80, 89, 90])
@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (Heads(32, 8, 128), torch.bfloat16),
        (Heads(9, 3, 64), torch.float16),
        (Heads(1, 1, 256), torch.bfloat16),
        (Heads(4, 2, 24), torch.float32),
    ],
    ids=str,
)
def test_launches_compile(arch, heads, dtype):
    from tests.support.triton_checks import SHARED_MEMORY, compile_only, resources
    from warmroute_kernels.gpu.kernels import GpuKernels

    kernels = GpuKernels(
        heads, dtype, dtype, "meta"
    )  # production sizes, with no memory behind them
    cache = kernels.new_cache(200_000)
    with compile_only(arch) as compiled:
        for spans in [(0, 1)], [(0, 100), (200, 201)]:
            plan = kernels.plan(batch_of(spans, np.zeros((len(spans), 13), int)))
            qkv = torch.empty(len(plan.slots), (heads.query + 2 * heads.kv) * heads.size)
            qkv, rotations = map(kernels.from_torch, (qkv, torch.empty(256, heads.size)))
            kernels.rope_write(qkv, rotations, cache, plan)
            kernels.attend(qkv, cache, plan, 0)
    assert sorted(kernel.name for kernel in compiled.values()) == ["attend", "attend", "write_kv"]
    for kernel in compiled.values():
        used = resources(kernel)
        assert used.shared <= SHARED_MEMORY[arch]
        if dtype != torch.float32:
            assert (used.spilled, used.tensor_cores) == (0, kernel.name == "attend")
