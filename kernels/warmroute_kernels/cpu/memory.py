"""Aligned memory for weights and KV pages."""

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64  # bytes
_SLAB_BYTES = 64 << 20


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes that start on a cache line and take up memory only once they are touched."""
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size]


class Arena:
    """A bump allocator over large slabs, which NumPy asks Linux to back with huge pages."""

    def __init__(self) -> None:
        self._free = aligned_zeros(0)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        if size > _SLAB_BYTES // 4:
            return aligned_zeros(size)
        if size > len(self._free):
            self._free = aligned_zeros(_SLAB_BYTES)
        array, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return array
