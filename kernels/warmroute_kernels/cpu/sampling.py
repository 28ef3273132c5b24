"""Draws a token from each row of logits, with no sort. An item of work is one row."""

from typing import Any

import numpy as np

from warmroute_kernels.cpu.metadata import TOKENS
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import routine, versioned
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load, load_some, splat, store
from warmroute_kernels.cpu.work_stealing import ITEM, take

_BLOCK = 256  # weights that are summed in float32, before the sum goes on in float64
_ONE = 0x3F800000  # the bits of 1.0


@versioned
def draw(seat: Any, step: Any, logits: Any, vocab: int, draws: Any, out: Any) -> None:
    """A line of `draws` holds the fields of a Draw."""
    while take(seat, step[TOKENS]):
        item = seat[ITEM]
        weights, rule = at(logits, int(draws[6 * item]) * vocab), at(draws, 6 * item + 1)
        top_k, top_p, floor = rule[1], rule[2], np.float32(rule[3])
        _exponentiate(weights, vocab, np.float32(rule[0]))
        # Each filter comes down to the least weight that it keeps. The largest weight is 1.
        least = _threshold(weights, vocab, top_k, True) if top_k < vocab else np.float32(0)
        if top_p < 1:
            mass = _total(weights, vocab, least, False)
            if top_k < vocab:  # of ties at the k-th place, only those within k count
                mass -= (_total(weights, vocab, least, True) - top_k) * least
            least = max(least, _threshold(weights, vocab, top_p * mass, False))
        out[item] = _invert(weights, vocab, max(floor, least), rule[4])


@routine
def _exponentiate(row: Pointer, vocab: int, temperature: float) -> None:
    whole, peak = vocab - vocab % WIDTH, splat(-np.inf)
    for d in range(0, whole, WIDTH):
        peak = vector.maximum(peak, load(at(row, d)))
    for d in range(whole, vocab):
        peak = vector.maximum(peak, splat(row[d]))
    peak, scale = vector.max_across(peak), splat(np.float32(1) / temperature)
    for d in range(0, whole, WIDTH):
        store(at(row, d), vector.exp((load(at(row, d)) - peak) * scale))
    for d in range(whole, vocab):
        row[d] = vector.first(vector.exp((splat(row[d]) - peak) * scale))


@routine
def _total(weights: Pointer, count: int, floor: float, counting: bool) -> float:
    """The sum, or else the number, of the weights that reach `floor`."""
    total, limit = 0.0, splat(floor)
    for start in range(0, count, _BLOCK):
        sums = splat(0.0)
        for d in range(start, min(start + _BLOCK, count), WIDTH):
            values = (
                load(at(weights, d)) if d + WIDTH <= count else load_some(at(weights, d), count - d)
            )
            sums = sums + vector.if_at_least(values, limit, splat(1.0) if counting else values)
        total += vector.first(vector.sum_across(sums))
    return total


@routine
def _threshold(weights: Pointer, vocab: int, wanted: float, counting: bool) -> Any:
    """The highest floor whose total reaches `wanted`. Positive floats are ordered as their bits."""
    low, high = 0, _ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _total(weights, vocab, np.int32(middle).view(np.float32), counting) >= wanted:
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)


@routine
def _invert(weights: Pointer, vocab: int, floor: float, uniform: float) -> int:
    """The first token at which the kept weights add up to this share of their sum."""
    wanted, chosen, before, passed = uniform * _total(weights, vocab, floor, False), 0, 0.0, 0.0
    for start in range(0, vocab, _BLOCK):
        block = _total(at(weights, start), min(_BLOCK, vocab - start), floor, False)
        if block > 0:
            chosen, before, passed = start, passed, passed + block
            if passed >= wanted:
                break
    token = chosen
    for index in range(chosen, min(chosen + _BLOCK, vocab)):
        if weights[index] >= floor and weights[index] > 0:
            token, before = index, before + weights[index]
            if before >= wanted:
                break
    return token
