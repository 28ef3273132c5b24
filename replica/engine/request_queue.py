"""The sequences that wait for a slot, by tenant, by priority and by client's request."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import TypeAlias

from replica.engine.sequence import Sequence, Share

_Queues: TypeAlias = dict[Share, dict[Sequence, None]]  # ordered sets, the oldest first


class RequestQueue:
    """One tenant's."""

    def __init__(self) -> None:
        self.weight = 1.0  # the tenant's, as its latest request gave it
        self._by_priority: dict[int, _Queues] = {}

    def __bool__(self) -> bool:
        return bool(self._by_priority)

    def __len__(self) -> int:
        return sum(sum(map(len, queues.values())) for queues in self._by_priority.values())

    def __iter__(self) -> Iterator[Sequence]:
        return (s for queues in self._by_priority.values() for q in queues.values() for s in q)

    def is_alone(self, sequence: Sequence) -> bool:
        """Whether no other sequence of its request waits."""
        return len(self._by_priority[sequence.request.priority][sequence.share]) == 1

    def append(self, sequence: Sequence) -> None:
        queues = self._by_priority.setdefault(sequence.request.priority, {})
        queues.setdefault(sequence.share, {})[sequence] = None
        self.weight = sequence.request.tenant.weight

    def prepend(self, sequence: Sequence) -> None:
        if not self:
            self.weight = sequence.request.tenant.weight
        queues = self._by_priority.get(priority := sequence.request.priority, {})
        queue = {sequence: None} | queues.pop(sequence.share, {})
        self._by_priority[priority] = {sequence.share: queue} | queues

    def remove(self, sequence: Sequence) -> None:
        queues = self._by_priority[sequence.request.priority]
        del queues[sequence.share][sequence]
        if not queues[sequence.share]:
            del queues[sequence.share]
        if not queues:
            del self._by_priority[sequence.request.priority]

    def heads(self, limit: int) -> Iterator[tuple[int, Sequence]]:
        """Up to `limit` sequences, each with its place in its request.

        They are taken evenly from the oldest requests of the first priorities.
        """
        levels = [self._by_priority[priority].values() for priority in sorted(self._by_priority)]
        each = max(1, limit // max(1, sum(map(len, levels))))
        for queue in islice(chain.from_iterable(levels), limit):
            yield from enumerate(islice(queue, each))


class TenantQueues:
    def __init__(self) -> None:
        self.by_tenant: dict[str, RequestQueue] = {}  # none is empty

    def __bool__(self) -> bool:
        return bool(self.by_tenant)

    def __len__(self) -> int:
        return sum(map(len, self.by_tenant.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self.by_tenant.values())

    def append(self, sequence: Sequence) -> None:
        self.by_tenant.setdefault(sequence.tenant, RequestQueue()).append(sequence)

    def prepend(self, sequence: Sequence) -> None:
        self.by_tenant.setdefault(sequence.tenant, RequestQueue()).prepend(sequence)

    def remove(self, sequence: Sequence) -> None:
        (queue := self.by_tenant[sequence.tenant]).remove(sequence)
        if not queue:
            del self.by_tenant[sequence.tenant]
