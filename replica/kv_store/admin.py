"""Summarizes and clears a store, with no model. Both raise SetupError or StoreError."""

from collections import defaultdict
from typing import NamedTuple

from replica.kv_store.backends import open_backend
from replica.kv_store.inventory import Inventory, StoredObject, take_inventory


class NamespaceSummary(NamedTuple):
    version: int  # of the format
    namespace: str  # one for each model and arithmetic
    objects: int
    size_bytes: int
    tokens: int | None  # over its objects, some of which overlap. None in an unknown version.
    oldest: float  # when an object was written, in seconds since the epoch
    newest: float


class StoreSummary(NamedTuple):
    namespaces: list[NamespaceSummary]  # the most recently written is first
    leftovers: int  # unfinished writes, and markers whose objects are gone
    leftover_bytes: int
    foreign: int  # files among the store's own that it did not write

    @property
    def objects(self) -> int:
        return sum(namespace.objects for namespace in self.namespaces)

    @property
    def size_bytes(self) -> int:
        """What counts towards `kv_store_gb`."""
        return sum(namespace.size_bytes for namespace in self.namespaces) + self.leftover_bytes

    @property
    def tokens(self) -> int:
        return sum(namespace.tokens or 0 for namespace in self.namespaces)


def summarize_store(location: str) -> StoreSummary:
    return _summarize(take_inventory(open_backend(location)))


def clear_store(location: str) -> StoreSummary:
    """Delete the store's own objects, of every model and version. Return what it held.

    Replicas may be running: to them it is a miss.
    """
    backend = open_backend(location)
    inventory = take_inventory(backend)
    entries = [entry for o in reversed(inventory.objects) for entry in (o.entry, o.marker) if entry]
    backend.delete([entry.path for entry in entries + inventory.leftovers])
    return _summarize(inventory)


def _summarize(inventory: Inventory) -> StoreSummary:
    groups = defaultdict[tuple[int, str], list[StoredObject]](list)
    for stored in inventory.objects:
        groups[stored.version, stored.namespace].append(stored)
    namespaces = [
        NamespaceSummary(
            version,
            namespace,
            objects=len(group),
            size_bytes=sum(o.entry.size for o in group),
            tokens=sum(o.run.blocks * o.block_size for o in group if o.run) or None,
            oldest=min(o.entry.modified for o in group),
            newest=max(o.entry.modified for o in group),
        )
        for (version, namespace), group in groups.items()
    ]
    return StoreSummary(
        namespaces=sorted(namespaces, key=lambda namespace: -namespace.newest),
        leftovers=len(inventory.leftovers),
        leftover_bytes=sum(entry.size for entry in inventory.leftovers),
        foreign=len(inventory.foreign),
    )
