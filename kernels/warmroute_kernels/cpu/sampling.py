"""Sort-free sampling: top-k and top-p become thresholds, found by bisection. A task is one row.

A token's weight is its unnormalized probability, exp((logit - max logit) / temperature).
"""

from typing import Any

import numpy as np

from warmroute_kernels.cpu.metadata import NUM_TOKENS
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import entry_point, jit
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load, load_masked, splat, store
from warmroute_kernels.cpu.work_stealing import TASK_ID, next_task

_BLOCK = 256  # weights are summed in float32 within a block, and in float64 across blocks
_ONE_BITS = 0x3F800000  # 1.0 as float32


@entry_point
def draw(ctx: Any, metadata: Any, logits: Any, vocab: int, draws: Any, out: Any) -> None:
    """Each row of `draws` holds the six fields of a `Draw`. Logits are overwritten by weights."""
    while next_task(ctx, metadata[NUM_TOKENS]):
        task = ctx[TASK_ID]
        weights, params = at(logits, int(draws[6 * task]) * vocab), at(draws, 6 * task + 1)
        # `params` is (temperature, top_k, top_p, min_p, uniform).
        top_k, top_p, min_p = params[1], params[2], np.float32(params[3])
        _exponentiate(weights, vocab, np.float32(params[0]))
        # Each filter reduces to the smallest weight that it keeps. The largest weight is 1.
        threshold = _find_threshold(weights, vocab, top_k, True) if top_k < vocab else np.float32(0)
        if top_p < 1:
            mass = _sum_kept(weights, vocab, threshold, False)
            if top_k < vocab:  # of ties at the k-th place, only those within k count
                mass -= (_sum_kept(weights, vocab, threshold, True) - top_k) * threshold
            threshold = max(threshold, _find_threshold(weights, vocab, top_p * mass, False))
        out[task] = _inverse_cdf(weights, vocab, max(min_p, threshold), params[4])


@jit
def _exponentiate(row: Pointer, vocab: int, temperature: float) -> None:
    vector_end, row_max = vocab - vocab % WIDTH, splat(-np.inf)
    for d in range(0, vector_end, WIDTH):
        row_max = vector.maximum(row_max, load(at(row, d)))
    for d in range(vector_end, vocab):
        row_max = vector.maximum(row_max, splat(row[d]))
    row_max, scale = vector.reduce_max(row_max), splat(np.float32(1) / temperature)
    for d in range(0, vector_end, WIDTH):
        store(at(row, d), vector.exp((load(at(row, d)) - row_max) * scale))
    for d in range(vector_end, vocab):
        row[d] = vector.first(vector.exp((splat(row[d]) - row_max) * scale))


@jit
def _sum_kept(weights: Pointer, count: int, threshold: float, count_only: bool) -> float:
    """The sum of the weights at or above `threshold`, or with `count_only` their number."""
    total, limit = 0.0, splat(threshold)
    for start in range(0, count, _BLOCK):
        sums = splat(0.0)
        for d in range(start, min(start + _BLOCK, count), WIDTH):
            values = (
                load(at(weights, d))
                if d + WIDTH <= count
                else load_masked(at(weights, d), count - d)
            )
            sums = sums + vector.mask_below(values, limit, splat(1.0) if count_only else values)
        total += vector.first(vector.reduce_sum(sums))
    return total


@jit
def _find_threshold(weights: Pointer, vocab: int, target: float, count_only: bool) -> Any:
    """The highest threshold at which `_sum_kept` reaches `target`.

    It bisects on the bits, since positive floats are ordered like their bit patterns.
    """
    low, high = 0, _ONE_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if _sum_kept(weights, vocab, np.int32(middle).view(np.float32), count_only) >= target:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@jit
def _inverse_cdf(weights: Pointer, vocab: int, threshold: float, uniform: float) -> int:
    """The first token at which the cumulative kept weight reaches `uniform` times the total."""
    target, chosen_block, cdf, cdf_at_block_end = (
        uniform * _sum_kept(weights, vocab, threshold, False),
        0,
        0.0,
        0.0,
    )
    for start in range(0, vocab, _BLOCK):
        block_sum = _sum_kept(at(weights, start), min(_BLOCK, vocab - start), threshold, False)
        if block_sum > 0:
            chosen_block, cdf, cdf_at_block_end = (
                start,
                cdf_at_block_end,
                cdf_at_block_end + block_sum,
            )
            if cdf_at_block_end >= target:
                break
    token = chosen_block
    for index in range(chosen_block, min(chosen_block + _BLOCK, vocab)):
        if weights[index] >= threshold and weights[index] > 0:
            token, cdf = index, cdf + weights[index]
            if cdf >= target:
                break
    return token
