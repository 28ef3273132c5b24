"""The prefixes that have saved most work lately."""

from typing import NamedTuple

from replica.protocol.block_hashes import last_summary_depth

_HALF_LIFE_S, _MOST = 120, 2048


class Hot(NamedTuple):
    key: bytes
    landmark: bytes  # the key by which replicas' summaries list it
    blocks: int
    uses: float  # each halves with age
    used_at: float

    def at(self, now: float) -> "Hot":
        uses = self.uses * 0.5 ** ((now - self.used_at) / _HALF_LIFE_S)
        return self._replace(uses=uses, used_at=now)


class HotPrefixes:
    def __init__(self) -> None:
        self._prefixes: dict[bytes, Hot] = {}

    def add(self, keys: bytes, blocks: int, now: float) -> None:
        """Count a reuse of the first `blocks` of a prompt."""
        key, landmark = (
            keys[8 * depth - 8 : 8 * depth] for depth in (blocks, last_summary_depth(blocks))
        )
        known = self._prefixes.get(key, Hot(key, landmark, blocks, 0.0, now)).at(now)
        self._prefixes[key] = known._replace(uses=known.uses + 1)
        if len(self._prefixes) > _MOST:
            self._prefixes = {hot.key: hot for hot in self.top(_MOST // 2, now)}

    def top(self, count: int, now: float) -> list[Hot]:
        aged = [hot.at(now) for hot in self._prefixes.values()]
        return sorted(aged, key=lambda hot: -hot.uses * hot.blocks)[:count]
