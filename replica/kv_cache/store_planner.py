"""Decides what to read from the KV store, and what to write to it. It does no I/O.

Whoever does the I/O makes these calls:

- For a read from `plan_read`: `on_lookup`, `KVConnector.write` for what arrives, `finish_read`.
- For a write from `next_write`: `KVConnector.read`, `finish_write`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from replica.engine.step_cost import StepCostModel
from replica.kv_cache.blocks import hashes_up_to
from replica.kv_cache.connector import KVConnector
from replica.kv_cache.windows.hashes import Chain
from replica.kv_store.known_runs import KnownRuns
from replica.kv_store.pacing import Backoff, Estimate, RateLimit
from replica.kv_store.runs import Run, run_ending_at, run_length, runs_holding, runs_of
from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import BlockHash
from replica.protocol.costs import TEMPLATE_TOKENS
from replica.protocol.requests import GenerationRequest
from replica.protocol.store_stats import StoreStats

# Both start optimistic, since only a read measures them.
_INITIAL_BYTES_PER_S = 2e9
_INITIAL_DELAY_S = 1e-3
_LOOKUP_SHARE = 0.05  # of a prefill's time, that may go on looking for what is not known to exist
_MAX_QUEUED_PREFIXES = 256  # beyond that, the oldest is not written
_MAX_RECENT_ENDS = 2048
_MAX_MARKS = 256  # at the end of a drain
_MARK_PERIOD_S = 600.0  # a prefix that is in use is marked so this often
_MAX_PREFIX_SHARE = 0.5  # of the store, for one prefix, or for what all replicas keep at a drain
_DRAIN = b""  # the key of a drain's writes in the queue


@dataclass(frozen=True, eq=False)
class StoreRead:
    """A planned read of as much of a prefix as the store has."""

    hashes: Sequence[BlockHash]  # from the first block on
    start: int  # the first block that is missing here
    cost: StepCostModel


class StoreWrite(NamedTuple):
    """A run to store unless it is there. With no `hashes`, it is only to be marked as used."""

    run: Run
    hashes: Sequence[BlockHash]  # of the run's own blocks


class StorePlanner:
    def __init__(
        self,
        connector: KVConnector,
        pending_blocks: dict[BlockHash, object],
        spec: ModelSpec,
        clock: Callable[[], float],
    ) -> None:
        settings, block_bytes = spec.settings, connector.block_bytes
        self._connector, self._pool = connector, connector.pool
        self._pending_blocks, self._clock = pending_blocks, clock
        self._block_size, self.run_length = settings.block_size, run_length(block_bytes)
        self._max_prefix_blocks = int(_MAX_PREFIX_SHARE * settings.kv_store_gb * 1e9 / block_bytes)
        self._max_drain_blocks = self._max_prefix_blocks // settings.effective_max_replicas
        self.assume_speeds(
            block_bytes / self._block_size / _INITIAL_BYTES_PER_S,
            _INITIAL_DELAY_S,
            settings.kv_store_write_mb_s * 1e6 / block_bytes,
        )
        self.on_queued: Callable[[], None] = lambda: None  # `next_write` may now have something
        self.read_blocks = self.written_blocks = self.errors = self.size_bytes = 0
        # Apart, since a store that is full can still be read.
        self._read_backoff, self._write_backoff = Backoff(clock), Backoff(clock)
        self._known = KnownRuns()
        # Reads may share blocks, which stay pending until the last of them gives up.
        self._claims, self._claimed_ends = Counter[BlockHash](), dict[StoreRead, int]()
        self._damaged: dict[Run, None] = {}
        # Where recent prompts and answers ended, and whether in a session. The latest is last.
        self._recent_ends: dict[BlockHash, bool] = {}
        self._queue: dict[BlockHash, Iterator[StoreWrite]] = {}  # by a prefix's last block
        self._writing: set[Run] = set()
        self._draining, self._drain_ends = False, list[BlockHash]()  # the most valuable is first

    def assume_speeds(
        self, read_s_per_token: float, read_delay_s: float, write_blocks_per_s: float
    ) -> None:
        """Set the initial estimates of a read, and the limit on writes."""
        self._token_s = Estimate(read_s_per_token, self._clock)
        self._delay_s = Estimate(read_delay_s, self._clock)
        self._rate = RateLimit(write_blocks_per_s, self._clock)

    # What the store has

    def known_blocks(self, hashes: Sequence[BlockHash], start: int = 0) -> int:
        """Up to which block a prefix is known to be stored, going on from `start`."""
        length = self.run_length
        while start < len(hashes):
            end = min(start - start % length + length, len(hashes))
            if run_ending_at(hashes, end, length) not in self._known:
                stored = filter(self._known.__contains__, runs_holding(hashes, start, length))
                return next((run.end for run in stored), start)
            start = end
        return start

    def known_resume_point(self, hashes: Sequence[BlockHash], start: int, end: int) -> int:
        """The last block up to `end` whose window is known to be stored, or else `start`."""
        chains = (Chain(self._pool.shape, hashes, point) for point in range(end, start, -1))
        stored = (c for c in chains if run_ending_at(c, len(c), self.run_length) in self._known)
        return next((chain.end for chain in stored), start)

    def on_listing(self, known: KnownRuns, size_bytes: int) -> None:
        self._known, self.size_bytes = known, size_bytes
        for run in self._damaged:  # the listing may have begun before it was deleted
            known.discard(run)

    def on_damage(self, run: Run) -> None:
        """An object was damaged, and is gone. It is written again once it has been computed."""
        self.errors += 1
        self._known.discard(run)
        self._damaged[run] = None
        _keep_latest(self._damaged, _MAX_QUEUED_PREFIXES)

    # Reads

    @property
    def read_delay_s(self) -> float:
        return self._delay_s.value

    @property
    def reads_are_failing(self) -> bool:
        return self._read_backoff.remaining_s > 0

    def plan_read(
        self, hashes: Sequence[BlockHash], local_blocks: int, cost: StepCostModel
    ) -> StoreRead | None:
        """Plan to read the blocks past `local_blocks`, if that may be quicker than computing them.

        `local_blocks` counts the leading blocks that are cached here or soon will be. The missing
        blocks are marked as pending, so that requests wait for them. Another replica may just have
        stored them, so a prefix that is not known is looked up too, if that costs next to nothing.
        """
        if local_blocks >= len(hashes) or self.reads_are_failing:
            return None
        read, end = StoreRead(hashes, self._pool.resumable(hashes), cost), len(hashes)
        if self.read_delay_s > _LOOKUP_SHARE * self._compute_s(read, local_blocks, end):
            end = self.known_blocks(hashes, read.start)
        if end <= local_blocks:
            return None
        if self._compute_s(read, local_blocks, end) <= self.read_delay_s + self._read_s(read, end):
            return None
        self._claimed_ends[read] = len(hashes)
        self._claims.update(hashes[read.start :])
        for block_hash in hashes[read.start :]:
            self._pending_blocks.setdefault(block_hash, self)
        return read

    def compute_s(self, read: StoreRead, end: int) -> float:
        """The prefill time that reading up to block `end` would save."""
        return self._compute_s(read, read.start, end)

    def on_lookup(self, read: StoreRead, end: int, delay_s: float) -> bool:
        """The store has the prefix up to block `end`. Return whether to go on and read that."""
        self._delay_s.observe(delay_s)
        end = max(end, read.start)
        self._release(read, end)
        length = self.run_length
        if not self._pool.shape.groups:  # or they may be there, and lack only a window
            for run in runs_holding(read.hashes, end, length) + runs_of(read.hashes, end, length):
                self._known.discard(run)
        if end > read.start:
            for run in runs_of(read.hashes[:end], read.start, length):
                self._known.add(run, self._known.used.get(run, -math.inf))
        return end > read.start and self._read_s(read, end) < self.compute_s(read, end)

    def on_slow_lookup(self, seconds: float) -> None:
        """A lookup was given up. The next is allowed longer, and fewer prompts are looked up."""
        self._delay_s.observe(seconds)

    def finish_read(
        self, read: StoreRead, blocks: int, seconds: float, failed: bool = False
    ) -> None:
        """Record how a read went after its lookup. Blocks that did not arrive are computed."""
        self._release(read, read.start)
        del self._claimed_ends[read]
        if blocks:
            self.read_blocks += blocks
            self._token_s.observe(seconds / (blocks * self._block_size))
        self.errors += failed
        self._read_backoff.record(failed)

    def _compute_s(self, read: StoreRead, start: int, end: int) -> float:
        size, cost = self._block_size, read.cost
        return cost.work(start * size, (end - start) * size) * cost.prefill_s_per_token

    def _read_s(self, read: StoreRead, end: int) -> float:
        return (
            self._pool.shape.blocks_between(read.start, end)
            * self._block_size
            * self._token_s.value
        )

    def _release(self, read: StoreRead, start: int) -> None:
        end, self._claimed_ends[read] = self._claimed_ends[read], start
        for block_hash in read.hashes[start:end]:
            if others := self._claims.pop(block_hash) - 1:
                self._claims[block_hash] = others
            elif self._pending_blocks.get(block_hash) is self:
                del self._pending_blocks[block_hash]

    # Writes

    def on_finish(
        self, request: GenerationRequest, hashes: Sequence[BlockHash], hit_tokens: int
    ) -> None:
        """A sequence has ended. `hashes` are its cached blocks, and it reused `hit_tokens`."""
        size = self._block_size
        prompt = min(len(request.prompt) // size, len(hashes))
        hit = min((hit_tokens + 1) // size, prompt)  # a prompt's last token never counts as a hit
        if len(request.outputs) > 1 and hit == prompt:  # it only shares its first choice's prompt
            hit = 0
        # A template may write the end of a turn differently once another follows.
        continues = hit < prompt and any(
            block_hash in self._recent_ends for block_hash in hashes[max(0, hit - 2) : hit]
        )
        ends = [min(mark.tokens // size, prompt) for mark in request.retention]
        ends += self._take_damaged(hashes)
        if not continues:
            ends.append(hit)
        is_live = bool(request.session or request.is_agent_turn)
        if is_live := is_live or (continues and hit * size > TEMPLATE_TOKENS):
            # Of its answer only whole runs, since the next turn supersedes a partial one.
            ends += prompt, max(prompt, len(hashes) - len(hashes) % self.run_length)
        last = -math.inf
        for end in sorted({*ends} - {0}):
            if end > last + self._pool.shape.blocks // 4:  # each takes a whole window along
                self._enqueue(hashes[: (last := end)])
        _keep_latest(self._queue, math.inf if self._draining else _MAX_QUEUED_PREFIXES)
        for end in len(hashes), prompt:
            if end:
                self._recent_ends.pop(hashes[end - 1], None)
                self._recent_ends[hashes[end - 1]] = is_live
        _keep_latest(self._recent_ends, _MAX_RECENT_ENDS)

    def start_drain(self) -> None:
        """Queue what is worth keeping, with no limit on the rate: reused prefixes, sessions, and
        then other prompts and answers, the latest first."""
        self._draining, pool, recent = True, self._pool, self._recent_ends
        self._write_backoff = Backoff(self._clock)  # the store may be back, and it is now or never
        ends = [p.hashes[-1] for p in self._connector.hot_prefixes(pool.total + pool.host_total)]
        ends += sorted(recent, key=recent.__getitem__)[::-1]
        self._drain_ends = [last for last in dict.fromkeys(ends) if last in pool.tree]
        self._queue[_DRAIN] = self._drain_writes()
        self.on_queued()

    def rank_drained(self) -> None:
        """Queue marks in place of the drain's remaining writes, the most valuable last.

        It was written first, so it would be the last to warm a replica and the first to be deleted.
        """
        self._queue.pop(_DRAIN, None)
        self._queue = {_DRAIN: self._drain_marks()} | self._queue
        self.on_queued()

    def end_drain(self) -> None:
        self._draining = False
        self._queue.pop(_DRAIN, None)

    def write_wait_s(self) -> float:
        """How long until `next_write` may give something. Infinite if nothing is queued."""
        if not self._queue:
            return math.inf
        return max(self._write_backoff.remaining_s, 0.0 if self._draining else self._rate.wait_s)

    def next_write(self) -> StoreWrite | None:
        """A run that is cached now, and not known to be stored. Several may be under way."""
        while self.write_wait_s() == 0:
            last, writes = next(iter(self._queue.items()))
            if write := next(writes, None):
                self._writing.add(write.run)
                self._rate.take(len(write.hashes))
                return write
            del self._queue[last]
        return None

    def finish_write(
        self, write: StoreWrite, stored: bool, written_bytes: int = 0, failed: bool = False
    ) -> None:
        """`stored` with no `written_bytes` means that another replica had written it."""
        self._writing.discard(write.run)
        if stored:
            self._known.add(write.run, self._clock())
        if written_bytes:
            self.written_blocks += len(write.hashes)
            self.size_bytes += written_bytes
        else:
            self._rate.take(-len(write.hashes))
        if failed:
            self.errors += 1
            self._write_backoff.record(failed=True)
            # So that the runs after it are not left without their parent.
            if write.hashes:
                self._queue.pop(last := write.run.last, None)
                self._queue = {last: self._writes_of(self._cached_prefix(last))} | self._queue
        elif written_bytes:
            self._write_backoff.record(failed=False)

    @property
    def is_writing(self) -> bool:
        """Whether a write is under way, or is queued and not held back by a failure."""
        return bool(self._writing or (self._queue and not self._write_backoff.remaining_s))

    def _take_damaged(self, hashes: Sequence[BlockHash]) -> list[int]:
        runs = [r for r in self._damaged if r.end <= len(hashes) and hashes[r.end - 1] == r.last]
        for run in runs:
            del self._damaged[run]
        return [run.end for run in runs]

    def _enqueue(self, hashes: Sequence[BlockHash]) -> None:
        if hashes and hashes[-1] not in self._queue:
            self._queue[hashes[-1]] = self._writes_of(hashes)
            self.on_queued()

    def _drain_writes(self) -> Iterator[StoreWrite]:
        """Bounded, or the last and least of them would push the first out of a small store."""
        kept = set[BlockHash]()
        for hashes in map(self._cached_prefix, self._drain_ends):
            kept.update(self._pool.shape.chain(hashes))
            if (excess := len(kept) - self._max_drain_blocks) > 0:
                yield from self._writes_of(hashes[:-excess])
                return
            yield from self._writes_of(hashes)

    def _drain_marks(self) -> Iterator[StoreWrite]:
        for hashes in map(self._cached_prefix, reversed(self._drain_ends[:_MAX_MARKS])):
            chain = Chain(self._pool.shape, hashes, len(hashes))
            if hashes and (run := run_ending_at(chain, len(chain), self.run_length)) in self._known:
                yield StoreWrite(run, ())

    def _cached_prefix(self, last: BlockHash) -> list[BlockHash]:
        """As much of it as can be resumed."""
        block = self._pool.tree.get(last)
        hashes = hashes_up_to(block, block.depth) if block else []
        return hashes[: self._pool.resumable(hashes, len(hashes))]

    def _writes_of(self, hashes: Sequence[BlockHash]) -> Iterator[StoreWrite]:
        """Lazy, so that each run is judged when its turn comes."""
        if len(hashes) * self._block_size <= TEMPLATE_TOKENS:
            return
        pool, hashes = self._pool, hashes[: self._max_prefix_blocks]
        if pool.shape.groups:
            hashes = hashes[: pool.resumable(hashes)]
        # A lookup finds the prefix's own last run, and goes on from there to its window's.
        chain = pool.shape.chain(hashes)
        own_runs, chain_runs = (runs_of(part, 0, self.run_length) for part in (hashes, chain))
        runs = [*dict.fromkeys(own_runs + chain_runs)]
        for run in runs:
            if run not in self._known and run not in self._writing:
                if not pool.ids_of([run.last]):  # evicted since
                    return
                yield StoreWrite(run, chain[run.start : run.end])
        # Marking a prefix's last run marks all of it.
        used = self._known.used.get(runs[-1], math.inf) if runs else math.inf
        if used < self._clock() - _MARK_PERIOD_S and runs[-1] not in self._writing:
            yield StoreWrite(runs[-1], ())

    def stats(self, max_summary_bytes: int) -> StoreStats:
        known = self._known
        summary = known.snapshot_summary if self._pool.lists_snapshots else known.summary
        return StoreStats(
            summary=summary.encode(max_summary_bytes),
            read_s_per_token=math.inf if self.reads_are_failing else self._token_s.value,
            read_delay_s=self.read_delay_s,
            read_blocks=self.read_blocks,
            written_blocks=self.written_blocks,
            errors=self.errors,
            size_bytes=self.size_bytes,
        )


def _keep_latest(entries: dict[Any, Any], count: float) -> None:
    while len(entries) > count:
        del entries[next(iter(entries))]
