"""Binary searches for a fleet's capacity, and for the replicas that given traffic needs."""

from collections.abc import Callable
from dataclasses import replace

from benchmarks.simulate.replay import Setup

_PRECISION = 1.02
_MIN_SPEED, _MAX_SPEED, _MAX_REPLICAS = 1 / 64, 1024.0, 256


def capacity(passes: Callable[[Setup], bool], setup: Setup) -> float:
    """The largest speed-up that passes, to within 2% and up to _MAX_SPEED. 0 if none passes."""
    low, high, speed, stride = 0.0, float("inf"), setup.speed, 1.08
    while high > low * _PRECISION and _MIN_SPEED <= speed <= _MAX_SPEED:
        low, high = (speed, high) if passes(replace(setup, speed=speed)) else (low, speed)
        if low and high < float("inf"):
            speed = (low * high) ** 0.5
        else:
            speed, stride = (speed * stride if low else speed / stride), min(2.0, stride**2)
    return low


def fewest_replicas(passes: Callable[[Setup], bool], setup: Setup) -> int | None:
    low, high = 0, setup.replicas
    while not passes(replace(setup, replicas=high)):
        if high >= _MAX_REPLICAS:
            return None
        low, high = high, min(2 * high, _MAX_REPLICAS)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if passes(replace(setup, replicas=middle)) else (middle, high)
    return high
