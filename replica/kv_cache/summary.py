"""The summary of its cache that a replica reports to routers."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np


class CacheSummary:
    """A multiset of the summary keys of blocks that are cached, or soon will be.

    An accepted request adds its prompt's keys at once, so that routers see it before its prefill.
    """

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}  # the most recently added come last

    def __contains__(self, key: int) -> bool:
        return key in self._counts

    def __iter__(self) -> Iterator[int]:
        return iter(self._counts)

    @property
    def size(self) -> int:
        """The encoded size in bytes."""
        return 8 * len(self._counts)

    def add(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._counts[key] = self._counts.pop(key, 0) + 1

    def remove(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]

    def encode(self, max_bytes: int) -> bytes:
        """Return the most recent keys that fit, sorted."""
        keys = np.fromiter(islice(reversed(self._counts), max_bytes // 8), "<u8")
        return np.sort(keys).tobytes()
