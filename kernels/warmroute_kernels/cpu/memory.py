"""Aligned memory for weights and KV pages."""

import numpy as np
from numpy.typing import NDArray

_LINE = 64  # bytes in a cache line
_CHUNK = 64 << 20


def aligned(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes that start on a cache line and take up memory only once they are touched."""
    raw = np.zeros(size + _LINE, np.uint8)
    start = -raw.ctypes.data % _LINE
    return raw[start : start + size]


class Arena:
    """Cuts small arrays out of large ones, for which NumPy asks Linux for huge pages."""

    def __init__(self) -> None:
        self._rest = aligned(0)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > _CHUNK // 4:
            return aligned(size)
        if size > len(self._rest):
            self._rest = aligned(_CHUNK)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _LINE :]
        return taken
