"""Attention alone, on the model's shapes."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import triton.testing

from benchmarks.batches import Sharing, Span, batch_of, shared_tables
from benchmarks.gpu.scale import Jobs, Scale
from benchmarks.gpu.timing import copy_bandwidth, seconds_each
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import Heads

_TYPE = torch.bfloat16


def jobs(scale: Scale, device: torch.device) -> Jobs:
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    heads = Heads(*(scale.model[name] for name in names))

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=_TYPE, device=device)

    def attention_s(spans: Sequence[Span], *sharing: Sharing, cascade: bool = True) -> float:
        """Each call has a cache of its own, as each layer does, so none finds its keys in L2."""
        kernels = GpuKernels(heads, _TYPE, _TYPE, device, cascade=cascade)
        tables = shared_tables([end for _, end in spans], *sharing)
        pages, numbers = np.unique(tables, return_inverse=True)
        plan = kernels.plan(batch_of(spans, numbers.reshape(tables.shape)))
        qkv = random(plan.size, (heads.query + 2 * heads.kv) * heads.size)
        caches = (kernels.new_cache(len(pages))[0].normal_() for _ in range(scale.repeats))
        return seconds_each([partial(kernels.attend, qkv, cache, plan, 0) for cache in caches])

    def decode(sequences: int, length: int) -> str:
        stored = sequences * length * 2 * heads.kv * heads.size * _TYPE.itemsize
        speed = stored / attention_s([(length - 1, length)] * sequences)
        peak = 1e9 * triton.testing.get_dram_gbps()
        copying = copy_bandwidth(scale.copy_bytes, scale.repeats, device)
        shares = f"{speed / peak:.0%} of peak (target 86%), {speed / copying:.0%} of a copy"
        return f"{speed / 1e9:.0f} GB/s, {shares}"

    def prefill() -> str:
        counts = heads.query, heads.kv, heads.kv
        q, k, v = (random(1, scale.prefill, n, heads.size).transpose(1, 2) for n in counts)
        sdpa = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        ours, theirs = attention_s([(0, scale.prefill)]), seconds_each([sdpa] * scale.repeats)
        return f"{1e6 * ours:.0f} µs, {theirs / ours:.2f} times SDPA's speed (target 0.8)"

    def cascade(sequences: int, shared: int, own: int) -> str:
        spans, sharing = [(shared + own - 1, shared + own)] * sequences, (range(sequences), shared)
        on, off = (attention_s(spans, sharing, cascade=choice) for choice in (True, False))
        return f"{1e6 * on:.0f} µs, {off / on:.1f} times plain attention's speed (target 5)"

    for shape in scale.decodes:
        yield "decode attention, {} sequences of {}".format(*shape), partial(decode, *shape)
    yield f"prefill attention, {scale.prefill} tokens", prefill
    name = "cascade, {} sequences with {} shared tokens and {} of their own".format(*scale.cascade)
    yield name, partial(cascade, *scale.cascade)
