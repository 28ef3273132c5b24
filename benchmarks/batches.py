"""Builds batches on shuffled KV pages, and runs attention on them with any set of kernels."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.interface import PAGE_SIZE, Batch, Heads, Kernels

Span: TypeAlias = tuple[int, int]  # the positions that a step computes for a sequence: start, end
Sharing: TypeAlias = tuple[Sequence[int], int]  # sequences, and the leading tokens that they share


def batch_of(spans: Sequence[Span], tables: NDArray[Any]) -> Batch:
    """Build the batch that computes each sequence's span. Empty spans are left out."""
    pairs = zip(spans, tables, strict=True)
    kept = [(np.arange(begin, end), table) for (begin, end), table in pairs if begin < end]
    return Batch(
        starts=np.cumsum([0] + [len(positions) for positions, _ in kept], dtype=np.int32),
        positions=np.concatenate([positions for positions, _ in kept], dtype=np.int32),
        slot_mapping=np.concatenate(
            [t[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p, t in kept]
        ).astype(np.int32),
        table_starts=np.cumsum([0] + [len(table) for _, table in kept], dtype=np.int32),
        pages=np.concatenate([table for _, table in kept]).astype(np.int32),
    )


def shared_tables(lengths: Sequence[int], *sharing: Sharing) -> NDArray[Any]:
    """Shuffled block tables, in which the sequences of each `Sharing` have the same first pages."""
    width = -(-max(lengths) // PAGE_SIZE)
    tables = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width)
    for sequences, tokens in sharing:
        tables[sequences, : tokens // PAGE_SIZE] = tables[sequences[0], : tokens // PAGE_SIZE]
    return tables


def attention(
    kernels: Kernels,
    heads: Heads,
    spans: Sequence[Span],
    window: int = 0,
    first_page: int = 0,
    sharing: Sequence[Sharing] = (),
) -> torch.Tensor:
    """Write each sequence's KV up to the end of its span, and return the span's attention output.

    Inputs are seeded, so that two sets of kernels can be compared.
    """
    tables = first_page + shared_tables([end for _, end in spans], *sharing)
    cache = kernels.new_cache(first_page + tables.size)[0]
    if isinstance(cache, torch.Tensor):
        cache[first_page:] = torch.nan if cache.is_floating_point() else 255  # exposes bad reads
    angles = torch.arange(tables.shape[1] * PAGE_SIZE)[:, None] * 0.9 ** torch.arange(
        heads.size // 2
    )
    rotations = kernels.from_torch(torch.cat([angles.cos(), angles.sin()], 1))
    width = (heads.query + 2 * heads.kv) * heads.size
    rows = [
        torch.from_numpy(np.random.default_rng(seed).normal(size=(end, width))).float()
        for seed, (_, end) in enumerate(spans)
    ]
    unshared = {sequence: tokens for others, tokens in sharing for sequence in others[1:]}
    earlier = [(unshared.get(n, 0), begin) for n, (begin, _) in enumerate(spans)]
    for parts in earlier, spans:
        if any(begin < end for begin, end in parts):
            plan = kernels.plan(batch_of(parts, tables))
            qkv = torch.cat([row[begin:end] for row, (begin, end) in zip(rows, parts, strict=True)])
            qkv = kernels.from_torch(qkv)
            kernels.rope_write(qkv, rotations, cache, plan)
    return kernels.to_torch(kernels.attend(qkv, cache, plan, window)).cpu()
