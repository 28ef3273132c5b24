"""LoRA's kernels against the reference, alone and in the engine."""

from collections.abc import Sequence
from functools import partial
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.testing import assert_close

from benchmarks.gpu.adapters import save_adapters
from benchmarks.gpu.checks.kernel_checks import TOLERANCE
from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.results import Checks, Figure
from benchmarks.gpu.scale import Scale
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import Heads, Kernels
from warmroute_kernels.lora import LoraConfig, LoraFactors, LoraLayer
from warmroute_kernels.reference import ReferenceKernels

_HEADS = Heads(1, 1, 16)  # which LoRA does not use
_RANKS = (16, 16, 16), (3, 0, 37), (0, 8, 0), (0, 0, 0)  # of each adapter's parts
_LOGPROB_TOLERANCE = 0.1  # between bfloat16 and float32


def random_slots(kernels: Kernels, layer: LoraLayer, max_tokens: int, dtype: torch.dtype) -> Any:
    """A slot for each of four adapters, with `layer` as layer 1. Slot 1 had a larger one before."""
    layers, generator = [LoraLayer(8, (8,)), layer], torch.Generator().manual_seed(0)
    ranks = [[(2,), own[: len(layer.outputs)]] for own in _RANKS]
    slots = kernels.new_adapter_slots(LoraConfig(layers, ranks, len(ranks), max_tokens, dtype))

    def factors(inputs: int, outputs: int, rank: int) -> LoraFactors | None:
        shapes = (rank, inputs), (outputs, rank)
        a, b = (torch.randn(shape, generator=generator) / shape[1] ** 0.5 for shape in shapes)
        return LoraFactors(a, b, scale=0.5 + rank / 40) if rank else None

    for slot, adapter in (1, ranks[0]), *enumerate(ranks):
        parts = [
            [factors(inputs, *part) for part in zip(outputs, own, strict=True)]
            for (inputs, outputs), own in zip(layers, adapter, strict=True)
        ]
        slots.load(slot, slots.pack(parts))
    return slots


def check_lora(kernels: GpuKernels, layer: LoraLayer, counts: Sequence[int]) -> None:
    """For each number of tokens in `counts`. Those with no adapter must keep their bits."""
    reference = ReferenceKernels(_HEADS, torch.float32, torch.float32, kernels.device)
    ours, theirs = (
        random_slots(side, layer, max(counts), kernels.dtype) for side in (kernels, reference)
    )
    for tokens in counts:
        token_slots = np.random.default_rng(tokens).integers(-1, len(_RANKS), tokens)
        token_slots[: -(-tokens // 3)] = 1  # as in a prefill
        x, before = (
            kernels.from_torch(torch.randn(tokens, n)) for n in (layer.inputs, sum(layer.outputs))
        )
        got, expected = before.clone(), before.float().clone()
        ours.assign(token_slots)
        theirs.assign(token_slots)
        kernels.add_lora(got, x, ours, 1)
        reference.add_lora(expected, x.float(), theirs, 1)
        tolerance = TOLERANCE[kernels.dtype]
        assert_close(got.float(), expected, atol=tolerance, rtol=tolerance)
        untouched = torch.from_numpy(token_slots < 0)
        assert torch.equal(got.cpu()[untouched], before.cpu()[untouched])


def _check_engine(scale: Scale, device: torch.device) -> list[Figure]:
    """Three adapters take turns in two slots, beside the base model, in CUDA graphs."""
    model, settings = scale.checked_model, scale.checked_settings | {"max_loras": 2}
    architecture = dummy_spec(model).architecture
    with TemporaryDirectory() as folder:
        settings["lora_modules"] = save_adapters(folder, architecture, (16, 5, 24), strength=0.5)
        driver, spec = (
            Driver(dummy_spec(model, **settings)),
            dummy_spec(model, **settings, device="cpu"),
        )
        heads = Heads(architecture.query_heads, architecture.kv_heads, architecture.head_size)
        reference = Driver(spec, ReferenceKernels(heads, torch.float32, torch.float32, device))
        prompt = Random(0).choices(range(architecture.vocab_size), k=scale.checked_tokens)
        options = {"max_tokens": scale.checked_tokens, "logprobs": 0, "seed": 1}
        names = {driver.add(prompt, m, **options): m for m in ("0", None, "1", "2")}
        driver.drain()
        errors = list[float]()
        for name, adapter in names.items():
            tokens = prompt + driver.tokens(name)
            scoring = reference.add(tokens, adapter, max_tokens=1, prompt_logprobs=0)
            reference.drain()
            expected = reference.outputs[scoring][0].prompt_logprobs[len(prompt) - 1 :]
            got = [entry for output in driver.outputs[name] for entry in output.logprobs]
            errors += (abs(a.logprob - b.logprob) for a, b in zip(got, expected, strict=True))
    worst = float(np.max(errors))  # Python's max would pass over a NaN
    assert worst < _LOGPROB_TOLERANCE, f"a logprob is off by {worst}"
    return [Figure("logprob_error", worst, "logprobs within {:.3f}")]


def checks(scale: Scale, device: torch.device) -> Checks:
    def kernel(dtype: torch.dtype, layer: LoraLayer) -> None:
        check_lora(GpuKernels(_HEADS, dtype, dtype, device), layer, scale.token_counts)

    hidden, mlp = scale.model["hidden_size"], scale.model["intermediate_size"]
    qkv, uneven = LoraLayer(hidden, (hidden, hidden // 4, hidden // 4)), LoraLayer(mlp + 3, (77,))
    yield "LoRA kernels, q, k and v", partial(kernel, torch.bfloat16, qkv)
    yield "LoRA kernels, uneven sizes", partial(kernel, torch.float16, uneven)
    yield "engine with LoRA adapters", partial(_check_engine, scale, device)
