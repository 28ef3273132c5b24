"""LoRA's shrink and expand on the CPU."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.gpu.checks.lora_checks import random_slots
from warmroute_kernels.cpu.kernels import CpuKernels
from warmroute_kernels.interface import Heads
from warmroute_kernels.lora import LoraLayer
from warmroute_kernels.reference import ReferenceKernels

ANY = Heads(1, 1, 16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layer", [LoraLayer(77, (2100, 5, 48)), LoraLayer(1, (1,))], ids=str)
def test_a_mixed_batch_matches_the_reference_and_each_token_alone(layer, dtype):
    kernels, reference = CpuKernels(ANY, dtype, 2), ReferenceKernels(ANY, torch.float32, dtype)
    ours, theirs = (random_slots(side, layer, 60, dtype) for side in (kernels, reference))
    token_slots = np.append([1] * 20, np.random.default_rng(0).integers(-1, 4, 40))
    x, before = torch.randn(60, layer.inputs), torch.randn(60, sum(layer.outputs))
    x[-1], before[token_slots < 0, 0] = torch.nan, -0.0

    def run(tokens):
        out = before[tokens].clone()
        ours.assign(token_slots[tokens])
        kernels.add_lora(out.numpy(), x[tokens].numpy(), ours, 1)
        return out

    got, expected = run(slice(None)), before.clone()
    theirs.assign(token_slots)
    reference.add_lora(expected, x, theirs, 1)
    assert_close(got, expected, atol=1e-4, rtol=1e-5, equal_nan=True)
    assert got[token_slots < 0].view(torch.int32).equal(before[token_slots < 0].view(torch.int32))
    kernels.threads = 1
    assert torch.cat([run(slice(n, n + 1)) for n in range(59)]).equal(got[:-1])
