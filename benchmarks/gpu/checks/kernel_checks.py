"""Each Triton kernel against the reference, which runs on the CPU. A mismatch raises."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch.testing import assert_close

from benchmarks.batches import attention, batch_of, shared_tables
from benchmarks.gpu.checks import state_checks
from benchmarks.gpu.results import Check, Checks
from benchmarks.gpu.scale import Scale
from warmroute_kernels.gpu.graphs import GpuPlan
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import (
    GELU_TANH,
    SILU,
    Activation,
    Batch,
    Heads,
    Kernels,
    SamplingRow,
)
from warmroute_kernels.quantized_kv import BITS
from warmroute_kernels.reference import ReferenceKernels

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
# Prefills, first chunks and later ones, then decodes and drafts: one shared-prefix group nested in
# another, a second group, and some that share nothing.
_SPANS = [(0, 1), (0, 37), (15, 16), (16, 17), (520, 560), (600, 601)]
_SPANS += [(690, 691), (700, 703), (680, 681), (685, 686), (330, 331), (321, 322)]
_SPANS += [(400, 401), (410, 418), (401, 402), (415, 416), (2400, 2401)]
_SHARING = [(range(6, 12), 304), (range(6, 10), 672), (range(12, 16), 400)]


def reference_for(kernels: GpuKernels) -> ReferenceKernels:
    return ReferenceKernels(kernels.heads, kernels.dtype, kernels.kv_dtype)


class FewPrograms(GpuKernels):
    """Launches so few programs that each loops over several tasks, as in a CUDA graph."""

    def plan(self, batch: Batch) -> GpuPlan:
        return super().plan(batch)._replace(programs=(3, 2, 3))


def check_attention(kernels: GpuKernels, window: int) -> None:
    got, expected = (
        attention(backend, kernels.heads, _SPANS, window, sharing=_SHARING)
        for backend in (kernels, reference_for(kernels))
    )
    # The GPU rounds dequantized KV to the activations' dtype, and the reference does not.
    tolerance = TOLERANCE[kernels.dtype] * (2 if kernels.format else 1)
    assert_close(got, expected, atol=tolerance, rtol=0)


def check_attention_options(kernels: GpuKernels, window: int) -> None:
    """A scale, a soft cap and sinks, in a layer that reads another's KV in a later KV group."""
    heads, types = kernels.heads, (kernels.dtype, kernels.kv_dtype)
    others = Heads(heads.query, 1, 16)  # of KV group 0
    sinks = torch.linspace(-2, 9, heads.query)
    got, expected = (
        attention(
            *(backend, heads, _SPANS, window),
            sharing=_SHARING,
            kv_group=2,
            scale=0.8 * heads.size**-0.5,
            softcap=2.0,
            sinks=backend.constant(sinks),
        )
        for backend in (
            type(kernels)(others, *types, kernels.device, window_heads=heads),
            ReferenceKernels(others, *types, window_heads=heads),
        )
    )
    assert_close(got, expected, atol=TOLERANCE[kernels.dtype], rtol=0)


def check_codes(kernels: GpuKernels, tokens: int) -> None:
    """Quantized KV pages must equal the reference's bit for bit."""

    def pages(backend: Kernels) -> torch.Tensor:
        heads, generator = kernels.heads, torch.Generator().manual_seed(0)
        qkv = torch.randn(tokens, (heads.query + 2 * heads.kv) * heads.size, generator=generator)
        rotations = backend.from_torch(torch.rand(tokens, heads.size, generator=generator))
        tables = shared_tables([tokens])
        cache: torch.Tensor = backend.new_cache(tables.size)[0].zero_()
        plan = backend.plan(batch_of([(0, tokens)], tables))
        backend.rope_write(backend.from_torch(qkv), rotations, cache, plan)
        return cache.cpu()

    assert_close(pages(kernels), pages(reference_for(kernels)), atol=0, rtol=0)


def check_partial_rope(kernels: GpuKernels) -> None:
    """A quarter of each head is rotated. Every factor is exact, so the pages' bits must agree."""

    def results(backend: Kernels) -> tuple[torch.Tensor, torch.Tensor]:
        heads, generator, tables = kernels.heads, torch.manual_seed(0), shared_tables([21])
        qkv = torch.randn(18, (heads.query + 2 * heads.kv) * heads.size, generator=generator)
        rotations = torch.randint(-2, 3, (21, heads.size // 4), generator=generator) / 2
        qkv, cache = backend.from_torch(qkv), backend.new_cache(tables.size)[0].zero_()
        plan, scales = backend.plan(batch_of([(3, 21)], tables)), 2.0 ** (torch.arange(21) % 3)
        backend.rope_write(
            qkv, backend.from_torch(rotations), cache, plan, 0, backend.constant(scales)
        )
        return qkv.cpu(), cache.cpu()

    assert_close(results(kernels), results(reference_for(kernels)), atol=0, rtol=0)


def check_edits(kernels: GpuKernels, vocab: int) -> None:
    """The kernel that applies logit bias and penalties."""
    rng, counts = np.random.default_rng(0), [vocab // 2, 0, 1, min(vocab, 513), 0]
    tokens = np.concatenate([rng.permutation(vocab)[:count] for count in counts])
    bias, penalty, offset = rng.uniform(0.5, 2, (3, len(tokens)))
    offset[::7] = -np.inf
    edits = np.stack([tokens, bias, penalty, offset], 1, dtype=np.float32)
    logits = torch.from_numpy(rng.normal(0, 3, (len(counts), vocab))).float()
    got = logits.to(kernels.device, copy=True)
    for backend, edited in (kernels, got), (reference_for(kernels), logits):
        backend.edit_logits(edited, np.cumsum([0, *counts], dtype=np.int32), edits)
    assert_close(got.cpu(), logits)


def check_rows(kernels: GpuKernels, width: int) -> None:
    """The fused row-wise kernels: norms with and without a sum, gated units, gates, a soft cap."""

    def results(backend: GpuKernels | ReferenceKernels) -> list[torch.Tensor]:
        def random(*shape: int) -> torch.Tensor:
            return backend.from_torch(torch.randn(shape, generator=generator))

        generator, heads = torch.Generator().manual_seed(0), backend.heads
        residual, qkv = random(5, width), random(5, (heads.query + 2 * heads.kv) * heads.size)
        backend.norm_heads(qkv, random(heads.query + heads.kv, heads.size), 1e-5)
        normed = [
            backend.add_norm(residual, x, random(width), 1e-5) for x in (None, random(5, width))
        ]
        normed.append(backend.add_norm(residual, random(5, width), random(width), 1e-5, (0.7, 0.3)))
        clamped = Activation(1.702, limit=1.0, up_offset=1.0)
        gated = [backend.act_mul(random(5, 2 * width), unit) for unit in (SILU, clamped)]
        ups = random(5, 3 * width)[:, width : 2 * width]
        gated.append(backend.act_mul(random(5, width), GELU_TANH, ups))
        gated += [random(5, width), random(5, width)]
        backend.gate(gated[-2], ups, silu=True)
        backend.gate(gated[-1], ups[:, 1:2], addend=random(5, width))
        capped = backend.to_torch(300 * random(5, width) ** 3, softcap=30.0)
        return [x.cpu() for x in (qkv, residual, *normed, *gated, capped)]

    tolerance = TOLERANCE[kernels.dtype]
    assert_close(results(kernels), results(reference_for(kernels)), atol=tolerance, rtol=tolerance)


def check_draws(kernels: GpuKernels, vocab: int) -> None:
    """The sampling kernel, on logits rounded to bfloat16 so that many tie.

    Rounding may move a draw to the next token, so it is bracketed by two reference draws.
    """
    settings = product((0.3, 1.5), (1, min(40, vocab), vocab), (0.0, 0.8, 1.0), (0.0, 0.1))
    generator = torch.Generator().manual_seed(0)
    rng = np.random.default_rng(0)
    params = [SamplingRow(2 * row, *param, rng.random()) for row, param in enumerate(settings)]
    draws = np.array(params)
    logits = (3 * torch.randn(2 * len(draws), vocab, generator=generator)).bfloat16().float()
    logits[:, 1::5] = -torch.inf
    got = kernels.draw(logits.to(kernels.device, copy=True), draws).cpu()
    lowest, highest = (
        reference_for(kernels).draw(
            logits.clone(),
            np.array([param._replace(uniform=param.uniform + by) for param in params]),
        )
        for by in (-1e-5, 1e-5)
    )
    assert_close(got, got.clamp(lowest, highest))


def checks(scale: Scale, device: torch.device) -> Checks:
    def bind(
        check: Callable[..., None],
        *arguments: int,
        case: tuple[int, int, int, str, int] = scale.attention_cases[0],
        kv_dtype: torch.dtype | None = None,
        kernels_class: type[GpuKernels] = GpuKernels,
    ) -> Check:
        """Bind a check to its arguments. Kernels are made on the call, so listing needs no GPU."""
        heads, dtype = Heads(*case[:3]), getattr(torch, case[3])
        return lambda: check(kernels_class(heads, dtype, kv_dtype or dtype, device), *arguments)

    for case in scale.attention_cases:
        queries, keys, size, dtype, window = case
        heads = f"{queries}/{keys} heads of {size} in {dtype}"
        name = f"attention, {heads}, window {window}"
        yield name, bind(check_attention, window, case=case)
        yield (
            f"{name}, on few programs",
            bind(check_attention, window, case=case, kernels_class=FewPrograms),
        )
        yield f"{name}, with every option", bind(check_attention_options, window, case=case)
        yield f"fused operations, {heads}", bind(check_rows, queries * size + 2, case=case)
        yield f"partial RoPE, {heads}", bind(check_partial_rope, case=case)
    for kv_dtype in [*BITS][: scale.max_cases]:
        name = "FP8" if kv_dtype.is_floating_point else f"int{BITS[kv_dtype]}"
        yield f"attention on {name} pages", bind(check_attention, 0, kv_dtype=kv_dtype)
        yield f"codes of {name} pages", bind(check_codes, scale.prefill, kv_dtype=kv_dtype)
        yield f"partial RoPE on {name} pages", bind(check_partial_rope, kv_dtype=kv_dtype)
    yield from state_checks.checks(scale, device)
    yield "penalties kernel", bind(check_edits, scale.model["vocab_size"])
    yield "sampler kernel", bind(check_draws, scale.model["vocab_size"])
