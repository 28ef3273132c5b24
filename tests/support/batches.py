"""Drives any set of kernels through a KV write and attention, on shuffled pages."""

import numpy as np
import torch

from warmroute_kernels.interface import PAGE, Batch


def batch_of(spans, tables):
    """One sequence per (first position, end) pair. An empty pair is left out."""
    kept = [(np.arange(*span), table) for span, table in zip(spans, tables, strict=True)]
    kept = [(positions, table) for positions, table in kept if len(positions)]
    arrays = (
        np.cumsum([0] + [len(positions) for positions, _ in kept]),
        np.concatenate([positions for positions, _ in kept]),
        np.concatenate([table[p // PAGE] * PAGE + p % PAGE for p, table in kept]),
        np.stack([table for _, table in kept]),
    )
    return Batch(*(array.astype(np.int32) for array in arrays))


def attention(kernels, heads, spans, window=0, first_page=0, dtype=torch.float32):
    """Store each sequence up to its span, then return the span's attention. Inputs are seeded."""
    width = max(-(-end // PAGE) for _, end in spans)
    pages = np.random.default_rng(0).permutation(len(spans) * width)
    tables = first_page + pages.reshape(len(spans), width)
    cache = kernels.new_cache(first_page + len(pages))
    angles = torch.arange(width * PAGE)[:, None] * 0.9 ** torch.arange(heads.size // 2)
    rotations = kernels.from_torch(torch.cat([angles.cos(), angles.sin()], 1).to(dtype))
    rows = [
        torch.from_numpy(
            np.random.default_rng(seed).normal(
                size=(end, (heads.query + 2 * heads.kv) * heads.size)
            )
        ).to(dtype)
        for seed, (_, end) in enumerate(spans)
    ]
    for parts in [(0, begin) for begin, _ in spans], spans:
        if any(begin < end for begin, end in parts):
            plan = kernels.plan(batch_of(parts, tables))
            qkv = torch.cat([row[begin:end] for row, (begin, end) in zip(rows, parts, strict=True)])
            qkv = kernels.from_torch(qkv)
            kernels.rope_write(qkv, rotations, cache, plan)
    return kernels.to_torch(kernels.attend(qkv, cache, plan, window))
