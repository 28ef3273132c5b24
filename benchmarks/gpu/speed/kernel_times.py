"""Seconds per call of one kernel at the model's shapes, for kernel_speed.py and sweep.py."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import mean

import numpy as np
import torch

from benchmarks.batches import Sharing, Span, batch_of, shared_tables
from benchmarks.gpu.checks.matmul_checks import Format, random_matrix
from benchmarks.gpu.checks.state_checks import delta_inputs, state_batch
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed.timing import seconds_each
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.gpu.matmul import products
from warmroute_kernels.gpu.matmul.packing import PackedMatrices, pack
from warmroute_kernels.gpu.tiles import MatmulShape
from warmroute_kernels.interface import Experts, Heads
from warmroute_kernels.state_layout import DeltaHeads, LayerState

DTYPE = torch.bfloat16
_TILES_PER_PAGE = 32  # of a recurrent state, as in Qwen3.5-9B


def heads_of(scale: Scale) -> Heads:
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    return Heads(*(scale.model[name] for name in names))


def mlp_matrices(scale: Scale) -> list[tuple[int, int]]:
    """The outputs and inputs of the two matrices that hold most of a layer's weights."""
    hidden, mlp = scale.model["hidden_size"], scale.model["intermediate_size"]
    return [(2 * mlp, hidden), (hidden, mlp)]


def attention_s(
    kernels: GpuKernels, repeats: int, spans: Sequence[Span], *sharing: Sharing
) -> float:
    """Time attention. Each call has its own KV cache, as each layer does, so that L2 is cold."""
    heads, tables = kernels.heads, shared_tables([end for _, end in spans], *sharing)
    pages, numbers = np.unique(tables, return_inverse=True)
    plan = kernels.plan(batch_of(spans, numbers.reshape(tables.shape)))
    width = (heads.query + 2 * heads.kv) * heads.size
    qkv = torch.randn(plan.size, width, dtype=kernels.dtype, device=kernels.device)
    caches = (kernels.new_cache(len(pages))[0].normal_() for _ in range(repeats))
    return seconds_each([partial(kernels.attend, qkv, cache, plan, 0) for cache in caches])


def decode_s(kernels: GpuKernels, repeats: int, sequences: int, length: int) -> float:
    return attention_s(kernels, repeats, [(length - 1, length)] * sequences)


def cascade_s(kernels: GpuKernels, repeats: int, sequences: int, shared: int, own: int) -> float:
    spans = [(shared + own - 1, shared + own)] * sequences
    return attention_s(kernels, repeats, spans, (range(sequences), shared))


def recurrent_s(
    kernels: GpuKernels, heads: DeltaHeads, repeats: int, spans: Sequence[Span], conv: bool = False
) -> float:
    """Time the delta rule, or the convolution. Each call is another layer's, so that L2 is cold."""
    page_floats = _TILES_PER_PAGE * heads.tile_floats
    pages = heads.num_pages(repeats, 4 * page_floats)
    plan = kernels.plan(state_batch(spans, pages))
    pool = torch.zeros(len(spans) * pages, page_floats, device=kernels.device)
    qkv, gates, decay = delta_inputs(heads, plan.size)
    x, weight = kernels.from_torch(qkv), torch.ones(heads.conv_width, heads.channels)
    call = partial(kernels.delta_rule, x, kernels.from_torch(gates), kernels.constant(decay))
    if conv:
        call = partial(kernels.short_conv, x, kernels.constant(weight))
    states = (LayerState(heads, pool, layer * heads.layer_tiles) for layer in range(repeats))
    return seconds_each([partial(call, state, plan) for state in states])


def linear_s(
    scale: Scale, device: torch.device, kind: Format, tokens: int, tile: MatmulShape | None = None
) -> float:
    """Time both of the MLP's matmuls. Each call has its own weights, so that L2 is cold."""
    total = 0.0
    for outputs, inputs in mlp_matrices(scale):
        x = torch.randn(tokens, inputs, dtype=DTYPE, device=device)
        weights = [packed(kind, 1, outputs, inputs, device) for _ in range(scale.repeats)]
        calls = [partial(products.linear, x, weight, tile) for weight in weights]
        total += seconds_each(calls)
    return total


def mixture_s(
    scale: Scale,
    device: torch.device,
    kind: Format | None,
    tokens: int,
    tile: MatmulShape | None = None,
) -> tuple[float, float]:
    """Time the first of the scale's mixtures. Also return the bytes of the experts that it uses."""
    count, top_k, hidden, width = scale.mixtures[0][1]
    sizes = (2 * width, hidden), (hidden, width)
    matrices = [packed(kind, count, *size, device) for size in sizes]
    x = torch.randn(tokens, hidden, dtype=DTYPE, device=device)
    # Each call routes anew, so that few of its experts are in L2.
    logits = [torch.randn(tokens, count, dtype=DTYPE, device=device) for _ in range(scale.repeats)]
    experts = Experts(matrices[0], matrices[1], top_k)
    calls = [partial(products.mixture, x, own, experts, tile=tile) for own in logits]
    used = mean(len(own.topk(top_k).indices.unique()) for own in logits)
    stored = sum(a.nbytes for m in matrices for a in (m.values, m.scales) if a is not None)
    return seconds_each(calls), stored * used / count


def packed(
    kind: Format | None, count: int, outputs: int, inputs: int, device: torch.device
) -> PackedMatrices:
    kind = kind and kind._replace(group=kind.group and math.gcd(kind.group, inputs))
    return pack([random_matrix(kind, outputs, inputs, device)] * count, None, DTYPE, device)
