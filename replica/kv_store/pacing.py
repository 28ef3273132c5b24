"""An estimate, a back-off and a rate limit, each on a clock that the caller gives."""

import math
from collections.abc import Callable

_SMOOTHING = 0.3
_MAX_OUTLIER = 8  # one measurement counts as at most this many times the estimate
_DECAY_S = 120.0
_MIN_BACKOFF_S, _MAX_BACKOFF_S = 1.0, 60.0
_BURST_S = 10.0  # of the rate, that may be used at once


class Estimate:
    """A moving average that decays to its initial value, or a slow spell would end all reads."""

    def __init__(self, initial: float, clock: Callable[[], float]) -> None:
        self._initial, self._clock = initial, clock
        self._excess, self._measured_at = 0.0, clock()

    @property
    def value(self) -> float:
        age_s = max(0.0, self._clock() - self._measured_at)
        return self._initial + self._excess * math.exp(-age_s / _DECAY_S)

    def observe(self, measured: float) -> None:
        old = self.value
        self._excess = old + _SMOOTHING * (min(measured, _MAX_OUTLIER * old) - old) - self._initial
        self._measured_at = self._clock()


class Backoff:
    """A pause after a failure, which doubles until something succeeds."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._pause_s, self._until = clock, 0.0, -math.inf

    @property
    def remaining_s(self) -> float:
        return max(0.0, self._until - self._clock())

    def record(self, failed: bool) -> None:
        if self.remaining_s:  # of a call that was under way when the pause began
            return
        self._pause_s = min(max(_MIN_BACKOFF_S, 2 * self._pause_s), _MAX_BACKOFF_S) * failed
        self._until = self._clock() + self._pause_s if failed else -math.inf


class RateLimit:
    """A token bucket that may go into debt, so that no amount is too large to take."""

    def __init__(self, per_s: float, clock: Callable[[], float]) -> None:
        self._per_s, self._clock, self._full_at = per_s, clock, -math.inf

    @property
    def wait_s(self) -> float:
        wait_s = self._full_at - _BURST_S - self._clock()
        return wait_s if wait_s > 1e-6 else 0.0  # less would be lost when added to a time

    def take(self, amount: float) -> None:
        """A negative amount is given back."""
        self._full_at = max(self._full_at, self._clock()) + amount / self._per_s
