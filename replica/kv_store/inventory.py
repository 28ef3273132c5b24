"""What a store holds, from one listing. The names give the prefix tree, so there is no index."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from replica.kv_store.backends import Backend, Entry
from replica.kv_store.object_format import VERSION, parse_path
from replica.kv_store.runs import Run
from replica.protocol.block_hashes import BlockHash

_ABANDONED_S = 60  # an unfinished write that has not grown for this long was killed


@dataclass(slots=True)
class StoredObject:
    version: int
    namespace: str
    block_size: int
    run: Run | None  # None in another version
    entry: Entry
    used: float  # when it or any object after it in a prefix was last written or marked
    marker: Entry | None = None


@dataclass
class Inventory:
    # The next to be deleted is last. So a parent always comes before its children.
    objects: list[StoredObject] = field(default_factory=list)
    leftovers: list[Entry] = field(default_factory=list)  # unfinished writes, and stray markers
    foreign: list[Entry] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(o.entry.size for o in self.objects) + sum(e.size for e in self.leftovers)

    def runs(self, namespace: str) -> dict[Run, float]:
        """A namespace's runs, each with when it was used. The latest is first."""
        return {o.run: o.used for o in self.objects if o.run and o.namespace == namespace}


def take_inventory(backend: Backend) -> Inventory:
    inventory, markers = Inventory(), dict[str, Entry]()
    for entry in backend.entries():
        if not (entry.is_file and (name := parse_path(entry.path))):
            inventory.foreign.append(entry)
        elif name.is_unfinished:
            inventory.leftovers.append(entry)
        elif name.is_marker:
            markers[entry.path.removesuffix(".used") + ".kv"] = entry
        else:
            inventory.objects.append(
                StoredObject(
                    name.version, name.namespace, name.block_size, name.run, entry, entry.modified
                )
            )
    children_used = defaultdict[tuple[str, BlockHash], float](float)
    for stored in sorted(inventory.objects, key=_depth, reverse=True):
        if marker := markers.pop(stored.entry.path, None):
            stored.marker, stored.used = marker, max(stored.used, marker.modified)
        if stored.version == VERSION and (run := stored.run):
            stored.used = max(stored.used, children_used[stored.namespace, run.last])
            parent = stored.namespace, run.parent
            children_used[parent] = max(children_used[parent], stored.used)
    inventory.leftovers += markers.values()
    inventory.objects.sort(key=lambda stored: (-stored.used, _depth(stored)))
    return inventory


def trim(backend: Backend, max_bytes: int) -> Inventory:
    """Delete abandoned writes, and then the least recently used leaves. Return what is left."""
    inventory, abandoned_before = take_inventory(backend), time.time() - _ABANDONED_S
    doomed = [entry for entry in inventory.leftovers if entry.modified < abandoned_before]
    inventory.leftovers = [e for e in inventory.leftovers if e.modified >= abandoned_before]
    excess = inventory.size - max_bytes
    while excess > 0 and inventory.objects:
        stored = inventory.objects.pop()
        doomed += filter(None, [stored.entry, stored.marker])
        excess -= stored.entry.size
    backend.delete([entry.path for entry in doomed])
    return inventory


def _depth(stored: StoredObject) -> int:
    return stored.run.end if stored.run else 0
