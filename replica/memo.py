"""Remembers results by a digest of their input, so that a prompt costs only what is new in it."""

import hashlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from replica.protocol.namespace import SHARED, CacheNamespace

_Result = TypeVar("_Result", bound=tuple[Any, ...])

MAX_BYTES = 128 << 20
_ENTRY_BYTES = 256  # its key, and its place in the dictionary


class MemoStore:
    """Bounded in bytes by LRU eviction. Thread-safe."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._results, self._lock = OrderedDict[bytes, Any](), threading.Lock()
        self._free_bytes = max_bytes

    def memo(self, namespace: CacheNamespace = SHARED) -> "Memo":
        return Memo(self, namespace.key)

    def get(self, key: bytes) -> Any:
        with self._lock:
            if (result := self._results.get(key)) is not None:
                self._results.move_to_end(key)
        return result

    def put(self, key: bytes, result: tuple[Any, ...]) -> None:
        with self._lock:
            if key not in self._results:  # another thread may have computed it too
                self._results[key] = result
                self._free_bytes -= _size(result)
            while self._free_bytes < 0:
                self._free_bytes += _size(self._results.popitem(last=False)[1])


class Memo(NamedTuple):
    """One namespace's results. No other finds them, so none can tell by a reply's speed."""

    store: MemoStore | None  # None: nothing is remembered
    salt: bytes = b""

    def get(self, kind: bytes, data: bytes, compute: Callable[[], _Result]) -> _Result:
        """What `compute` gives, which may depend only on `data` and on its `kind`, a name.

        That is a tuple of numbers, bytes and arrays. It is shared, so it must not be changed.
        """
        if self.store is None:
            return compute()
        # Processors have instructions for SHA-256, and none for BLAKE2.
        key = hashlib.sha256(b"%b%b:%b" % (self.salt, kind, data)).digest()
        result: _Result | None = self.store.get(key)
        if result is None:
            self.store.put(key, result := compute())
        return result


NO_MEMO = Memo(None)


def _size(result: tuple[Any, ...]) -> int:
    return _ENTRY_BYTES + sys.getsizeof(result) + sum(map(sys.getsizeof, result))
