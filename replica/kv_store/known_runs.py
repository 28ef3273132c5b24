"""What a replica knows to be in the store."""

from collections.abc import Iterable
from itertools import islice

from replica.kv_cache.summary import CacheSummary
from replica.kv_cache.windows.hashes import owner_key
from replica.kv_store.runs import Run
from replica.protocol.block_hashes import is_summary_depth, summary_key

_MAX_RUNS = 1 << 17


class KnownRuns:
    def __init__(self, listed: Iterable[tuple[Run, float]] = ()) -> None:
        """Each run has the time of its last use, and the latest is first. For a large store this
        takes too long for the event loop."""
        self.used: dict[Run, float] = {}  # the latest is last
        self.summary, self.snapshot_summary = CacheSummary(), CacheSummary()
        for run, used in reversed([*islice(listed, _MAX_RUNS)]):
            self.add(run, used)

    def __contains__(self, run: Run) -> bool:
        return run in self.used

    def add(self, run: Run, used: float) -> None:
        self.discard(run)
        self.used[run] = used
        self.summary.add(_summary_keys(run))
        self.snapshot_summary.add(_snapshot_keys(run))
        if len(self.used) > _MAX_RUNS:
            self.discard(next(iter(self.used)))

    def discard(self, run: Run) -> None:
        if self.used.pop(run, None) is not None:
            self.summary.remove(_summary_keys(run))
            self.snapshot_summary.remove(_snapshot_keys(run))


def _summary_keys(run: Run) -> list[int]:
    return [summary_key(run.last)] if is_summary_depth(run.end) else []


def _snapshot_keys(run: Run) -> list[int]:
    """The key of the block whose snapshot fills this run. A real one is larger than any run."""
    return [summary_key(run.last)] if owner_key(run.last) == owner_key(run.parent) else []
