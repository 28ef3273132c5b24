"""Logit edits, and sort-free sampling: top-k and top-p become thresholds, found by bisection.

A token's score is (logit - max logit) / temperature. Its weight, exp(score), is its unnormalized
probability.
"""

import triton
import triton.language as tl

_MIN_SCORE = tl.constexpr(-200.0)  # its weight is 0 in float32


@triton.jit
def edit(
    logits: tl.tensor, starts: tl.tensor, edits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program applies one row's edits, as `Kernels.edit_logits` describes them."""
    row = tl.program_id(0)
    end = tl.load(starts + row + 1)
    for start in range(tl.load(starts + row), end, BLOCK):
        index = start + tl.arange(0, BLOCK)
        fields, mask = edits + 4 * index.to(tl.int64), index < end
        target = (
            logits + row.to(tl.int64) * VOCAB + tl.load(fields, mask=mask, other=0.0).to(tl.int32)
        )
        x = tl.load(target, mask=mask, other=0.0) + tl.load(fields + 1, mask=mask, other=0.0)
        penalty = tl.load(fields + 2, mask=mask, other=1.0)
        x = tl.where(x > 0, tl.div_rn(x, penalty), x * penalty)
        tl.store(target, x + tl.load(fields + 3, mask=mask, other=0.0), mask=mask)


@triton.jit
def draw(
    logits: tl.tensor, draws: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program samples one token. A row of `draws` holds the six fields of a `Draw`."""
    params = draws + 6 * tl.program_id(0)
    row = logits + tl.load(params).to(tl.int64) * VOCAB
    temperature, top_k, top_p = tl.load(params + 1), tl.load(params + 2), tl.load(params + 3)
    min_p, uniform = tl.load(params + 4), tl.load(params + 5)
    maxima = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        maxima = tl.maximum(maxima, tl.load(row + token, mask=token < VOCAB, other=float("-inf")))
    source = row, tl.max(maxima), tl.div_rn(1.0, temperature)

    threshold = tl.full([], _MIN_SCORE, tl.float32)
    if top_k < VOCAB:
        threshold = _find_threshold(source, threshold, top_k, False, VOCAB, BLOCK)
    if top_p < 1:
        # Of the tokens that tie with the kth, only as many count as make k.
        count, mass, _, _ = _stats_above(source, threshold, VOCAB, BLOCK)
        mass += (top_k - count) * tl.exp(threshold)
        threshold = _find_threshold(source, threshold, top_p * mass, True, VOCAB, BLOCK)

    masses = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        masses += _kept_weights(source, start, threshold, min_p, VOCAB, BLOCK)
    remaining = uniform * tl.sum(masses)

    # Inverse CDF. If rounding leaves some mass over, the last kept token is picked.
    picked, start = 0, 0
    while (start < VOCAB) & (remaining >= 0):
        weights = _kept_weights(source, start, threshold, min_p, VOCAB, BLOCK)
        reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= remaining)
        picked = tl.max(tl.where(reached, start + tl.arange(0, BLOCK), picked))
        remaining -= tl.sum(weights)
        start += BLOCK
    tl.store(out + tl.program_id(0), picked)


@triton.jit
def _scores(
    source: tl.tuple, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    row, row_max, inverse_temperature = source
    token = start + tl.arange(0, BLOCK)
    score = (
        tl.load(row + token, mask=token < VOCAB, other=float("-inf")) - row_max
    ) * inverse_temperature
    return tl.where(score > _MIN_SCORE, score, _MIN_SCORE)  # NaN too, so that every search ends


@triton.jit
def _kept_weights(
    source: tl.tuple,
    start: tl.tensor,
    threshold: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    score = _scores(source, start, VOCAB, BLOCK)
    weights = tl.exp(score)
    return tl.where((score >= threshold) & (weights >= min_p), weights, 0.0)


@triton.jit
def _stats_above(
    source: tl.tuple, pivot: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the count, mass and minimum of the scores above `pivot`, and the rest's maximum."""
    counts, masses = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    lowest, below = tl.zeros([BLOCK], tl.float32), tl.full([BLOCK], _MIN_SCORE, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        score = _scores(source, start, VOCAB, BLOCK)
        above = score > pivot
        counts += tl.where(above, 1.0, 0.0)
        masses += tl.where(above, tl.exp(score), 0.0)
        lowest = tl.where(above, tl.minimum(lowest, score), lowest)
        below = tl.where(above, below, tl.maximum(below, score))
    return tl.sum(counts), tl.sum(masses), tl.min(lowest), tl.max(below)


@triton.jit
def _find_threshold(
    source: tl.tuple,
    low: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest score, from `low` up, that keeps at least `target` mass (or tokens)."""
    high = tl.zeros([], tl.float32)
    while low < high:
        # Each bound snaps to some token's score, so few iterations are needed.
        middle = tl.maximum((low + high) * 0.5, high - 8)
        count, mass, lowest, below = _stats_above(
            source, tl.where(middle < high, middle, low), VOCAB, BLOCK
        )
        enough = (mass if BY_MASS else count) >= target
        low, high = tl.where(enough, lowest, low), tl.where(enough, high, below)
    return low
