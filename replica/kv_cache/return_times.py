"""Learns when cached prefixes are hit again, and from that what each is worth keeping."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# A prefix's class, its age in seconds, its size, and whether it was hit at that age.
Wait: TypeAlias = tuple[int, float, int, bool]
_Table: TypeAlias = NDArray[np.float64]

# Ages fall into buckets that end at 1, 2, 4 and so on seconds.
_NUM_BUCKETS = 13
_ENDS = 2.0 ** np.arange(_NUM_BUCKETS)
_STARTS = np.append(0.0, _ENDS[:-1])
_WIDTHS = _ENDS - _STARTS
_PRIOR_HAZARD, _PRIOR_DECAY = 0.02, 0.7  # hits a second at first, and its fall with each bucket
_PRIOR_HITS, _CLASS_HITS = 3, 10  # the weights of the priors
# The share that is expected to be hit at an age that none has reached. If it were 0, a cache that
# evicts each prefix just before its return would never find out.
_OPTIMISM = 0.1
_HALF_LIFE = 4000  # in waits


class ReturnTimes:
    """A life table for each class of prefix: its hits at each age, and its time spent there."""

    def __init__(self, prior_odds: Sequence[float]) -> None:
        """A class is taken to be hit `prior_odds` times as often as the average, at first."""
        self._prior_odds = np.array(prior_odds)
        self._totals = self._tabulate([])
        self._ended: list[Wait] = []
        self.update([])

    def observe(self, wait: Wait) -> None:
        """A prefix has been hit, or evicted."""
        self._ended.append(wait)
        if len(self._ended) >= _HALF_LIFE // 4:
            self._add_ended()

    def update(self, waiting: Sequence[Wait], stride: int = 1) -> None:
        """Estimate anew, with one in every `stride` of the prefixes that are still `waiting`."""
        self._add_ended()
        hits, seconds, counts, sizes = self._totals + stride * self._tabulate(waiting)
        # Each class counts by its size, or a short prefix that all share would outweigh the rest.
        weights = (sizes.sum(1) + 1) / (counts.sum(1) + 1)
        weights /= (sizes.sum() + 1) / (counts.sum() + 1)
        # Where data is thin, an age is like the one before it, and a class is in proportion to all.
        average, expected = np.zeros(_NUM_BUCKETS), _PRIOR_HAZARD
        for bucket, (hit, waited) in enumerate(zip(weights @ hits, weights @ seconds, strict=True)):
            average[bucket] = (hit + _PRIOR_HITS) / (waited + _PRIOR_HITS / expected)
            expected = max(_PRIOR_DECAY * average[bucket], _OPTIMISM / _ENDS[bucket])
        odds = (hits.sum(1) + _PRIOR_HITS) / (seconds @ average + _PRIOR_HITS / self._prior_odds)
        hazard = (hits + _CLASS_HITS) / (seconds + _CLASS_HITS / np.outer(odds, average))
        self._worth: list[list[float]] = _gittins_index(hazard).tolist()

    def hits_per_second(self, reuse_class: int, age_s: float) -> float:
        """The most that keeping such a prefix can yield, if it is given up at the best time."""
        worth = self._worth[reuse_class]
        bucket, part = divmod(age_s if age_s < 1 else 1 + math.log2(age_s), 1)
        if bucket >= _NUM_BUCKETS - 1:
            return worth[-1] * float(_STARTS[-1]) / age_s
        return worth[int(bucket)] * (1 - part) + worth[int(bucket) + 1] * part

    def _add_ended(self) -> None:
        decay = 0.5 ** (len(self._ended) / _HALF_LIFE)
        self._totals, self._ended = decay * self._totals + self._tabulate(self._ended), []

    def _tabulate(self, waits: Sequence[Wait]) -> _Table:
        """By class and bucket: the hits, the seconds spent, and the waits that end, with sizes."""
        classes, ages, sizes, returned = np.array(waits).reshape(-1, 4).T
        table = np.zeros((4, len(self._prior_odds), _NUM_BUCKETS))
        rows, buckets = classes.astype(int), _ENDS[:-1].searchsorted(ages, "right")
        np.add.at(table[0], (rows, buckets), returned)
        np.add.at(table[1], rows, np.clip(ages[:, None] - _STARTS, 0, _WIDTHS))
        np.add.at(table[2], (rows, buckets), 1)
        np.add.at(table[3], (rows, buckets), sizes)
        return table


def _gittins_index(hazard: _Table) -> _Table:
    """At each bucket's start, the best ratio of expected hits to expected seconds in the cache."""
    survival = np.exp(-hazard * _WIDTHS)
    best, hits, seconds = (np.zeros_like(hazard) for _ in range(3))
    alive = np.ones_like(hazard)
    for ahead in range(_NUM_BUCKETS):  # buckets for which it is kept, less one
        starts = slice(_NUM_BUCKETS - ahead)
        hit = alive[:, starts] * (1 - survival[:, ahead:])
        hits[:, starts] += hit
        seconds[:, starts] += hit / hazard[:, ahead:]
        alive[:, starts] *= survival[:, ahead:]
        best = np.maximum(best, hits / seconds)
    return best
