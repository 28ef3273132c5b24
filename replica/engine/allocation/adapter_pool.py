"""Tracks which LoRA adapter each of the worker's adapter slots holds."""

from collections import Counter

from replica.protocol.steps import NO_ADAPTER


class AdapterPool:
    """Adapters are named by their digests. The base model, "", takes no slot."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: dict[str, int] = {}  # the least recently used first
        self._users = Counter[str]()  # sequences with an allocation
        self._loads: dict[int, str] = {}  # that the worker has yet to be told of

    @property
    def loaded(self) -> tuple[str, ...]:
        return tuple(self._slots)

    @property
    def num_free(self) -> int:
        return self._num_slots - len(self._users)

    def has_room(self, adapter: str) -> bool:
        return not adapter or adapter in self._users or self.num_free > 0

    def least_used(self) -> str:
        """Of the adapters in use, the one whose slot is nearest to being free."""
        return min(self._users, key=lambda adapter: (self._users[adapter], adapter))

    def acquire(self, adapter: str) -> int:
        """Return its slot. If it has none, it replaces the least recently used of the idle."""
        if not adapter:
            return NO_ADAPTER
        if adapter not in self._slots:
            if (slot := len(self._slots)) == self._num_slots:
                slot = self._slots.pop(next(old for old in self._slots if old not in self._users))
            self._slots[adapter], self._loads[slot] = slot, adapter
        self._users[adapter] += 1
        return self._slots[adapter]

    def release(self, adapter: str) -> None:
        """A step in flight may still use it. The worker loads its successor only after that."""
        if adapter:
            self._users -= Counter([adapter])
            self._slots[adapter] = self._slots.pop(adapter)

    def take_loads(self) -> list[tuple[int, str]]:
        loads, self._loads = self._loads, {}
        return [*loads.items()]

    def check(self, slots_in_use: list[int]) -> None:
        """Assert that it counts just these users."""
        counted = {self._slots[adapter]: users for adapter, users in self._users.items()}
        assert counted == Counter(slot for slot in slots_in_use if slot != NO_ADAPTER)
