"""The prefixes whose cache hits have saved the most prefill recently."""

from typing import NamedTuple

from replica.kv_store.runs import run_length
from replica.protocol.block_hashes import last_summary_depth

_HALF_LIFE_S = 120
_MAX_PREFIXES = 2048
_LONGEST_RUN = run_length(block_bytes=1)  # which every other length divides


class HotPrefix(NamedTuple):
    key: bytes  # of its last block
    summary_hash: bytes  # the key of its deepest block that replicas' summaries list
    run_hash: bytes  # and of its deepest that ends a whole run, which the KV store's summary lists
    blocks: int
    uses: float  # decays exponentially, and is as of `used_at`
    used_at: float
    group: str = ""  # of the cache namespace of all its uses. Empty if they had several.

    def decayed_to(self, now: float) -> "HotPrefix":
        uses = self.uses * 0.5 ** ((now - self.used_at) / _HALF_LIFE_S)
        return self._replace(uses=uses, used_at=now)


class HotPrefixes:
    def __init__(self) -> None:
        self._prefixes: dict[bytes, HotPrefix] = {}

    def add(self, keys: bytes, blocks: int, now: float, group: str = "") -> None:
        """Count a reuse of the first `blocks` of a prompt."""
        key = _key_at(keys, blocks)
        depth = last_summary_depth(blocks)
        listed = _key_at(keys, depth), _key_at(keys, depth - depth % _LONGEST_RUN or depth)
        new = HotPrefix(key, *listed, blocks, 0.0, now, group)
        known = self._prefixes.get(key, new).decayed_to(now)
        group = group if group == known.group else ""
        self._prefixes[key] = known._replace(uses=known.uses + 1, group=group)
        if len(self._prefixes) > _MAX_PREFIXES:
            self._prefixes = {hot.key: hot for hot in self.top(_MAX_PREFIXES // 2, now)}

    def top(self, count: int, now: float) -> list[HotPrefix]:
        decayed = [hot.decayed_to(now) for hot in self._prefixes.values()]
        return sorted(decayed, key=lambda hot: -hot.uses * hot.blocks)[:count]


def _key_at(keys: bytes, depth: int) -> bytes:
    return keys[8 * (depth - 1) : 8 * depth]
