"""Each Triton kernel against the reference, which runs on the CPU. A mismatch raises."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch.testing import assert_close

from benchmarks.batches import attention, batch_of, shared_tables
from benchmarks.gpu.results import Job, Jobs
from benchmarks.gpu.scale import Scale
from warmroute_kernels.gpu.graphs import GpuPlan
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import AWQWeight, Batch, Draw, Heads, Kernels
from warmroute_kernels.quantized_kv import BITS
from warmroute_kernels.reference import ReferenceKernels

_TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
# Prefills, first chunks and later ones, then decodes and drafts: one group nested in another, a
# second group, and some that share nothing.
_SPANS = [(0, 1), (0, 37), (15, 16), (16, 17), (520, 560), (600, 601)]
_SPANS += [(690, 691), (700, 703), (680, 681), (685, 686), (330, 331), (321, 322)]
_SPANS += [(400, 401), (410, 418), (401, 402), (415, 416), (2400, 2401)]
_SHARING = [(range(6, 12), 304), (range(6, 10), 672), (range(12, 16), 400)]


def reference_for(kernels: GpuKernels) -> ReferenceKernels:
    return ReferenceKernels(kernels.heads, kernels.dtype, kernels.kv_dtype)


class FewPrograms(GpuKernels):
    """As in a graph, a program takes several tasks in turn."""

    def plan(self, batch: Batch) -> GpuPlan:
        return super().plan(batch)._replace(programs=(3, 2, 3))


def check_attention(kernels: GpuKernels, window: int) -> None:
    got, expected = (
        attention(side, kernels.heads, _SPANS, window, sharing=_SHARING)
        for side in (kernels, reference_for(kernels))
    )
    # A widened code is rounded to the activations' type on the GPU, and not in the reference.
    tolerance = _TOLERANCE[kernels.dtype] * (2 if kernels.format else 1)
    assert_close(got, expected, atol=tolerance, rtol=0)


def check_codes(kernels: GpuKernels, tokens: int) -> None:
    """Quantized pages are the reference's to the bit."""

    def pages(side: Kernels) -> torch.Tensor:
        heads, generator = kernels.heads, torch.Generator().manual_seed(0)
        qkv = torch.randn(tokens, (heads.query + 2 * heads.kv) * heads.size, generator=generator)
        rotations = side.from_torch(torch.rand(tokens, heads.size, generator=generator))
        tables = shared_tables([tokens])
        cache: torch.Tensor = side.new_cache(tables.size)[0].zero_()
        plan = side.plan(batch_of([(0, tokens)], tables))
        side.rope_write(side.from_torch(qkv), rotations, cache, plan)
        return cache.cpu()

    assert_close(pages(kernels), pages(reference_for(kernels)), atol=0, rtol=0)


def check_edits(kernels: GpuKernels, vocab: int) -> None:
    chance, counts = np.random.default_rng(0), [vocab // 2, 0, 1, min(vocab, 513), 0]
    tokens = np.concatenate([chance.permutation(vocab)[:count] for count in counts])
    bias, penalty, offset = chance.uniform(0.5, 2, (3, len(tokens)))
    offset[::7] = -np.inf
    edits = np.stack([tokens, bias, penalty, offset], 1, dtype=np.float32)
    logits = torch.from_numpy(chance.normal(0, 3, (len(counts), vocab))).float()
    got = logits.to(kernels.device, copy=True)
    for side, own in (kernels, got), (reference_for(kernels), logits):
        side.edit_logits(own, np.cumsum([0, *counts], dtype=np.int32), edits)
    assert_close(got.cpu(), logits)


def check_rows(kernels: GpuKernels, width: int) -> None:
    def results(side: GpuKernels | ReferenceKernels) -> list[torch.Tensor]:
        def random(*shape: int) -> torch.Tensor:
            return side.from_torch(torch.randn(shape, generator=generator))

        generator, heads = torch.Generator().manual_seed(0), side.heads
        residual, qkv = random(5, width), random(5, (heads.query + 2 * heads.kv) * heads.size)
        side.norm_heads(qkv, random(heads.query + heads.kv, heads.size), 1e-5)
        normed = [side.add_norm(residual, x, random(width), 1e-5) for x in (None, random(5, width))]
        return [x.cpu() for x in (qkv, residual, *normed, side.silu_mul(random(5, 2 * width)))]

    tolerance = _TOLERANCE[kernels.dtype]
    assert_close(results(kernels), results(reference_for(kernels)), atol=tolerance, rtol=tolerance)


def check_awq(kernels: GpuKernels, outputs: int, inputs: int, group: int) -> None:
    generator, groups = torch.Generator().manual_seed(0), inputs // group
    codes, zeros = (
        torch.randint(16, (outputs, n), generator=generator, dtype=torch.uint8)
        for n in (inputs, groups)
    )
    scales = (torch.rand(outputs, groups, generator=generator) / (8 * inputs**0.5)).half()
    for tokens, bias in (1, None), (70, torch.randn(outputs, generator=generator)):
        x = torch.randn(tokens, inputs, generator=generator)
        got, expected = (
            side.linear(side.from_torch(x), side.pack(AWQWeight(codes, zeros, scales), bias)).cpu()
            for side in (kernels, reference_for(kernels))
        )
        assert_close(got, expected, atol=_TOLERANCE[kernels.dtype], rtol=_TOLERANCE[kernels.dtype])


def check_draws(kernels: GpuKernels, vocab: int) -> None:
    """The logits are bfloat16's, so many tie. A few draws may round to a neighbour."""
    settings = product((0.3, 1.5), (1, min(40, vocab), vocab), (0.0, 0.8, 1.0), (0.0, 0.1))
    generator = torch.Generator().manual_seed(0)
    numbers = np.random.default_rng(0)
    rules = [Draw(2 * row, *rule, numbers.random()) for row, rule in enumerate(settings)]
    draws = np.array(rules)
    logits = (3 * torch.randn(2 * len(draws), vocab, generator=generator)).bfloat16().float()
    logits[:, 1::5] = -torch.inf
    got = kernels.draw(logits.to(kernels.device, copy=True), draws).cpu()
    lowest, highest = (
        reference_for(kernels).draw(
            logits.clone(), np.array([rule._replace(uniform=rule.uniform + by) for rule in rules])
        )
        for by in (-1e-5, 1e-5)
    )
    assert_close(got, got.clamp(lowest, highest))


def jobs(scale: Scale, device: torch.device) -> Jobs:
    def job(
        check: Callable[..., None],
        *arguments: int,
        case: tuple[int, int, int, str, int] = scale.attention_cases[0],
        kv_dtype: torch.dtype | None = None,
        kind: type[GpuKernels] = GpuKernels,
    ) -> Job:
        """The kernels are made when it runs, so that listing it needs no GPU."""
        heads, dtype = Heads(*case[:3]), getattr(torch, case[3])
        return lambda: check(kind(heads, dtype, kv_dtype or dtype, device), *arguments)

    for case in scale.attention_cases:
        queries, keys, size, dtype, window = case
        heads = f"{queries}/{keys} heads of {size} in {dtype}"
        name = f"attention, {heads}, window {window}"
        yield name, job(check_attention, window, case=case)
        yield f"{name}, on few programs", job(check_attention, window, case=case, kind=FewPrograms)
        yield f"fused operations, {heads}", job(check_rows, queries * size + 2, case=case)
    for kv_dtype, bits in BITS.items():
        yield f"attention on int{bits} pages", job(check_attention, 0, kv_dtype=kv_dtype)
        yield f"codes of int{bits} pages", job(check_codes, scale.prefill, kv_dtype=kv_dtype)
    sizes = scale.model["intermediate_size"] + 8, max(128, scale.model["hidden_size"])
    yield "AWQ kernel", job(check_awq, *sizes, 128)
    yield "penalties kernel", job(check_edits, scale.model["vocab_size"])
    yield "sampler kernel", job(check_draws, scale.model["vocab_size"])
