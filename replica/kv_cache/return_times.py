"""Learns when cached prefixes are hit again, and from that what each is worth keeping."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Ages fall into buckets that end at 1, 2, 4 and so on seconds.
_NUM_BUCKETS = 13
_ENDS = 2.0 ** np.arange(_NUM_BUCKETS)
_STARTS = np.append(0.0, _ENDS[:-1])
_WIDTHS = _ENDS - _STARTS
MAX_AGE_S = float(_ENDS[-1])
_PRIOR_SHARE = 0.1  # of the prefixes that reach a bucket, that are hit in it
_PRIOR_WEIGHT = 8  # in prefixes
_HALF_LIFE = 4000  # in observations


class ReturnTimes:
    """A life table for each class of prefix: its hits at each age, and its time spent there."""

    def __init__(self, prior_odds: Sequence[float]) -> None:
        """A class is taken to be hit `prior_odds` times as often as the average, at first."""
        self._prior_odds = np.array(prior_odds)[:, None]
        self._hits = np.zeros((len(prior_odds), _NUM_BUCKETS))
        self._waited_s = np.zeros_like(self._hits)
        self._observed: list[tuple[int, float, bool]] = []
        self._worth: list[list[float]] = []
        self.update([])

    def observe(self, reuse_class: int, age_s: float, returned: bool) -> None:
        """A prefix has been hit at this age, or is no longer watched."""
        self._observed.append((reuse_class, age_s, returned))
        if len(self._observed) >= _HALF_LIFE // 4:
            self._take_observations()

    def update(self, waiting: Sequence[tuple[int, float]]) -> None:
        """Estimate anew. `waiting` has the class and age of each prefix that is still watched."""
        self._take_observations()
        table = np.array(waiting).reshape(-1, 2)
        waited_s = self._waited_s + self._exposure(table[:, 0].astype(int), table[:, 1])
        prior_s = _PRIOR_WEIGHT * _WIDTHS
        average = (self._hits.sum(0) + _PRIOR_SHARE * _PRIOR_WEIGHT) / (waited_s.sum(0) + prior_s)
        hazard = (self._hits + self._prior_odds * average * prior_s) / (waited_s + prior_s)
        self._worth = _gittins_index(hazard).tolist()

    def hits_per_second(self, reuse_class: int, age_s: float) -> float:
        """The most that keeping such a prefix can yield, if it is given up at the best time."""
        worth = self._worth[reuse_class]
        if age_s >= _STARTS[-1]:
            return worth[-1] * MAX_AGE_S / 2 / age_s
        bucket, part = divmod(age_s if age_s < 1 else 1 + math.log2(age_s), 1)
        return worth[int(bucket)] * (1 - part) + worth[int(bucket) + 1] * part

    def _take_observations(self) -> None:
        table, self._observed = np.array(self._observed).reshape(-1, 3), []
        classes, ages = table[:, 0].astype(int), table[:, 1]
        decay = 0.5 ** (len(table) / _HALF_LIFE)
        self._waited_s = decay * self._waited_s + self._exposure(classes, ages)
        self._hits *= decay
        np.add.at(self._hits, (classes, _ENDS[:-1].searchsorted(ages, "right")), table[:, 2])

    def _exposure(
        self, classes: NDArray[np.int64], ages: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """The seconds that prefixes of these classes and ages have spent in each bucket."""
        seconds = np.zeros_like(self._hits)
        np.add.at(seconds, classes, np.clip(ages[:, None] - _STARTS, 0, _WIDTHS))
        return seconds


def _gittins_index(hazard: NDArray[np.float64]) -> NDArray[np.float64]:
    """At each bucket's start, the best ratio of expected hits to expected seconds in the cache."""
    survival = np.exp(-hazard * _WIDTHS)
    best, hits, seconds = np.zeros((3, *hazard.shape))
    alive = np.ones_like(hazard)
    for ahead in range(_NUM_BUCKETS):  # buckets for which it is kept, less one
        starts = slice(_NUM_BUCKETS - ahead)
        hit = alive[:, starts] * (1 - survival[:, ahead:])
        hits[:, starts] += hit
        seconds[:, starts] += hit / hazard[:, ahead:]
        alive[:, starts] *= survival[:, ahead:]
        best = np.maximum(best, hits / seconds)
    return best
