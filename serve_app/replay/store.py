"""Generated turns by their keys. Each gateway has a store, and the aggregator has the fleet's."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

MAX_BYTES = 64 << 20
_ENTRY_BYTES = 450


class GeneratedTurn(NamedTuple):
    start: int  # in its prompt, after the last control token
    prefix: bytes  # a digest of the tokens before that
    calls: bytes  # see `TurnKeys.calls`
    opening: int  # how many of `tokens` were the prompt's
    tokens: bytes  # uint32, from `start` to the answer's end, without the token that ended it


Turns: TypeAlias = Mapping[bytes, GeneratedTurn | None]  # None: known to be absent


class TurnStore:
    """Bounded in bytes by LRU eviction."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._turns = OrderedDict[bytes, GeneratedTurn | None]()
        self._free_bytes = max_bytes

    def get(self, keys: Iterable[bytes]) -> Turns:
        found = {key: self._turns[key] for key in keys if key in self._turns}
        for key in found:
            self._turns.move_to_end(key)
        return found

    def put(self, turns: Turns) -> None:
        for key, turn in turns.items():
            if key in self._turns:
                if turn is None:
                    continue
                self._free_bytes += _size(self._turns.pop(key))
            self._turns[key] = turn
            self._free_bytes -= _size(turn)
        while self._free_bytes < 0:
            self._free_bytes += _size(self._turns.popitem(last=False)[1])


def _size(turn: GeneratedTurn | None) -> int:
    return _ENTRY_BYTES + (len(turn.tokens) if turn else 0)
