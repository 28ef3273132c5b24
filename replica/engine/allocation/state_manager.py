"""The KV cache manager of a hybrid model, whose recurrent layers keep a state in place of KV.

A sequence has a state of its own, which starts as a copy of a snapshot. A step that passes a
snapshot point writes a snapshot there as it goes. It also writes one at the last block that it
fills, which replaces the sequence's previous such *latest* snapshot. So an answer, or a sequence
that is preempted or aborted, leaves one at its end.
"""

from bisect import bisect_left
from collections import Counter, abc, deque

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.allocation.snapshot_points import Point, SnapshotPoints, choose_points
from replica.engine.batch import ScheduledBatch, ScheduledSequence
from replica.engine.sequence import Sequence, SequenceAllocation, StateTable
from replica.kv_cache.blocks import Block, WindowBlocks
from replica.kv_cache.windows.snapshot_pool import SnapshotPool
from replica.kv_cache.windows.snapshot_ranking import Protection
from replica.protocol.block_hashes import BlockHash, summary_key
from replica.protocol.requests import GenerationRequest
from replica.protocol.steps import SchedulerOutput
from replica.settings import Settings

# A long text keeps a spare snapshot each time that its KV has grown by this many states' size.
_SPARE_INTERVAL = 8
_POPULAR_RESUMES = 4  # after which a branch is kept even if it saves less than its size
_MIN_HOLDING_LENGTH = 4  # in states too, so that a held snapshot adds at most a fifth


class StateManager(KVCacheManager):
    pool: SnapshotPool

    def __init__(self, settings: Settings, pool: SnapshotPool) -> None:
        super().__init__(settings, pool)
        self.growth, self.state_blocks = 1, pool.shape.groups
        self._points = pool.wanted = SnapshotPoints()
        # The blocks that requests will compute once they are admitted: in all, and by request.
        self._queued = Counter[BlockHash]()
        self._queued_by: dict[str, abc.Sequence[BlockHash]] = {}

    @property
    def max_tokens(self) -> int:
        return (self.pool.total - 2 * self.state_blocks) * self.block_size

    def reusable_blocks(self, tokens: int) -> int:
        """A state cannot go back a token, as the last token's logits would need."""
        return (tokens - 1) // self.block_size

    def add_request(self, request: GenerationRequest, hashes: abc.Sequence[BlockHash]) -> int:
        pool, reusable = self.pool, self.reusable_blocks(len(request.prompt))
        resumable = pool.resumable(hashes, matched := min(pool.match(hashes), reusable))
        shared = bisect_left(hashes, True, matched, key=lambda h: not self._is_coming(h))
        points = choose_points(request, resumable, shared, self.block_size, self.state_blocks)
        for pinned, depth in pool.pinned_ends.items():
            if pinned in hashes[depth - 1 : depth]:
                points[depth] = Point.BRANCH
        coming = [n for n in points if n <= reusable and self._is_coming(hashes[n - 1])]
        self._points.add(request.id, hashes, points)
        self._queued_by[request.id] = hashes[resumable:]
        self._queued.update(hashes[resumable:])
        self._announce(request, [summary_key(hashes[n - 1]) for n in points if n > resumable])
        return max([resumable, *coming])

    def remove_request(self, request_id: str) -> None:
        super().remove_request(request_id)
        self._points.remove(request_id)
        self._dequeue(request_id)

    def num_blocks(self, sequence: Sequence) -> int:
        return super().num_blocks(sequence) + 2 * self.state_blocks

    def match(self, sequence: Sequence) -> int:
        """Count the leading blocks that it can resume after."""
        return self.pool.resumable(sequence.hashes, self._ideal_hit(sequence) // self.block_size)

    def _ideal_hit(self, sequence: Sequence) -> int:
        """The tokens that it would reuse if it needed no snapshot."""
        return sequence.first_position(super().match(sequence) * self.block_size)

    def is_next_block_pending(self, sequence: Sequence) -> bool:
        """True if a copy is bringing that block, or a snapshot further on is about to be taken."""
        matched, reusable = self.match(sequence), self.reusable_blocks(len(sequence.tokens))
        if matched == reusable:
            return False
        owner = self.pending_blocks.get(sequence.hashes[matched])
        points = self._points.of_request(sequence.request.id).items()
        return (owner is not None and not isinstance(owner, Sequence)) or any(
            block_hash in self.pending_blocks for n, block_hash in points if matched < n <= reusable
        )

    def blocks_to_allocate(self, sequence: Sequence) -> int:
        """With its own state, and a snapshot: the one that it starts from, or its first."""
        return super().blocks_to_allocate(sequence) + 2 * self.state_blocks

    def num_unshared_blocks(self, sequence: Sequence) -> int:
        states = _table(sequence.allocation).references() if sequence.allocation else ()
        unshared = sum(state.ref_count == 1 for state in states)
        return super().num_unshared_blocks(sequence) + self.state_blocks * unshared

    def _allocate(self, sequence: Sequence, matched: int) -> SequenceAllocation:
        pool, is_first = self.pool, sequence.num_hit_tokens is None
        if is_first:
            self._dequeue(sequence.request.id)
            sequence.num_no_snapshot_tokens = self._ideal_hit(sequence) - matched * self.block_size
        if snapshot := pool.tree[sequence.hashes[matched - 1]].window if matched else None:
            pool.reference(snapshot)
        allocation = super()._allocate(sequence, matched)
        if snapshot:
            snapshot.resumes += is_first and not sequence.choice
            snapshot.is_branch |= snapshot.resumes > 1  # a conversation resumes there only once
            pool.restore(snapshot)
            allocation.ready_after = max(allocation.ready_after, snapshot.ready_after)
        allocation.state_table = table = StateTable(pool.allocate_window(), deque(), matched)
        self._pass(allocation.block_table[:matched], sequence.request)
        if snapshot:
            self._copy_state(snapshot, table.own)
            # Where others will start too, it stays while it is in use, like the blocks before it.
            if snapshot.is_branch or len(sequence.request.outputs) > 1:
                table.origin = snapshot
            else:
                pool.release(snapshot, keep=True)
        return allocation

    def cache_full_blocks(
        self, sequence: Sequence, allocation: SequenceAllocation, num_computed_tokens: int
    ) -> None:
        super().cache_full_blocks(sequence, allocation, num_computed_tokens)
        pool, table = self.pool, _table(allocation)
        while table.writing and table.writing[0][0] <= allocation.num_cached_blocks:
            depth, snapshot = table.writing.popleft()
            block = allocation.block_table[depth - 1]
            if is_new := pool.cache_snapshot(snapshot, block):
                self._hold_or_release(table, snapshot, depth)
            self._drop_latest(table)
            if block.hash in self._points or not is_new:
                self._label(block)
                table.kept_depth = depth
            else:
                table.latest = snapshot
        pool.limit_spare()

    def free(self, sequence: Sequence) -> None:
        if allocation := sequence.allocation:
            table = _table(allocation)
            kept = allocation.block_table[table.kept_depth - 1].window if table.kept_depth else None
            if kept and table.latest:
                kept.answer_end = table.latest.owner
            for state in table.references():
                self.pool.release(state, keep=True)
        super().free(sequence)

    def _copy(self, parent: Sequence, source: SequenceAllocation) -> SequenceAllocation:
        copy, table = super()._copy(parent, source), _table(source)
        own = self.pool.allocate_window()
        self._copy_state(table.own, own)
        copy.state_table = StateTable(own, deque(), table.kept_depth, table.latest)
        return copy

    def finish_step(self, step: SchedulerOutput, batch: ScheduledBatch) -> SchedulerOutput:
        updates, planned, size = [], [], self.block_size
        for index, scheduled in enumerate(batch.sequences):
            table = _table(scheduled.allocation)
            if not table.is_synced:
                updates.append((scheduled.allocation.slot, table.own.ids))
                table.is_synced = True
            if scheduled.end // size > scheduled.start // size:
                planned += [(not wanted, index, n) for n, wanted in self._plan_snapshots(scheduled)]
        snapshots = []
        for is_latest, index, depth in sorted(planned):  # those at points get the room first
            scheduled = batch.sequences[index]
            if not (snapshot := self._allocate_snapshot(scheduled, is_latest)):
                break
            _table(scheduled.allocation).writing.append((depth, snapshot))
            snapshots.append((index, depth * size, snapshot.ids))
        step = step._replace(states=updates, snapshots=sorted(snapshots))
        return super().finish_step(step, batch)

    def check(self, allocations: list[SequenceAllocation]) -> None:
        super().check(allocations)
        self.pool.check_windows(_table(allocation).references() for allocation in allocations)

    def _is_coming(self, block_hash: BlockHash) -> bool:
        return block_hash in self._queued or block_hash in self.pending_blocks

    def _dequeue(self, request_id: str) -> None:
        for block_hash in self._queued_by.pop(request_id, ()):
            if others := self._queued.pop(block_hash) - 1:
                self._queued[block_hash] = others

    def _plan_snapshots(self, scheduled: ScheduledSequence) -> list[tuple[int, bool]]:
        """The depths at which a step should take them, each with whether it is a point."""
        first, last = scheduled.start // self.block_size, scheduled.end // self.block_size
        if writing := _table(scheduled.allocation).writing:
            first = max(first, writing[-1][0])
        passed = enumerate(scheduled.sequence.hashes[first:last], first + 1)
        points = {depth: True for depth, block_hash in passed if block_hash in self._points}
        return [*({last: False} | points).items()] if last > first else []

    def _allocate_snapshot(
        self, scheduled: ScheduledSequence, is_latest: bool
    ) -> WindowBlocks | None:
        """Each running sequence is left a block to grow into."""
        pool, table, reserve = self.pool, _table(scheduled.allocation), self.num_allocations
        reserved = self.reserved_for_others(scheduled.sequence)
        if reserved and pool.available < self.state_blocks + reserved:
            return None
        if pool.shares and not pool.shares.is_largest(scheduled.allocation.account):
            return pool.allocate_snapshot(Protection.WITHIN_SHARE, reserve)  # its own, at worst
        if is_latest:
            return pool.allocate_snapshot(Protection.NONE, reserve)
        if table.held and pool.available < self.state_blocks + reserve:
            pool.release(table.held, keep=True)
            table.held = None
        is_marked = scheduled.sequence.request.retention
        return pool.allocate_snapshot(
            Protection.RETAINED if is_marked else Protection.WANTED, reserve
        )

    def _hold_or_release(self, table: StateTable, snapshot: WindowBlocks, depth: int) -> None:
        """By the time of a preemption every idle snapshot is gone, so a long sequence holds one."""
        released: WindowBlocks | None = snapshot
        shared = table.origin.owner.depth if table.origin and table.origin.owner else 0
        if depth - shared >= _MIN_HOLDING_LENGTH * self.state_blocks:
            released, table.held = table.held, snapshot
        if released:
            self.pool.release(released, keep=True)

    def _copy_state(self, source: WindowBlocks, target: WindowBlocks) -> None:
        for source_id, target_id in zip(source.ids, target.ids, strict=True):
            self.pool.transfers.move(source_id, target_id)

    def _label(self, block: Block) -> None:
        """Record on a block's snapshot why it is wanted."""
        if (snapshot := block.window) and (point := self._points.at(block.hash or b"")):
            snapshot.is_branch |= point is Point.BRANCH
            snapshot.is_user_turn |= point is Point.USER_TURN
            self.pool.reference(snapshot)  # it may have been spare
            self.pool.release(snapshot, keep=True)

    def _pass(self, blocks: list[Block], request: GenerationRequest) -> None:
        """A sequence starts after these, so its conversation is unlikely to go back among them."""
        previous = 0
        for block in blocks:
            if not (snapshot := block.window):
                continue
            is_small, previous = block.depth - previous < self.state_blocks, block.depth
            is_taken_branch = block is blocks[-1] and snapshot.is_branch
            snapshot.is_passed = not (is_taken_branch or block.hash in self._points)
            if block.hash in self._points:
                self._label(block)
                continue
            # Nor to the end of the answer that followed, if the template has rewritten that.
            if (end := snapshot.answer_end) and end.window:
                self.pool.make_spare(end.window)
            if snapshot.is_passed and is_small and snapshot.resumes < _POPULAR_RESUMES:
                snapshot.is_branch = False
            if not (snapshot.is_user_turn and request.ends_with_tool_result):
                self.pool.make_spare(snapshot)

    def _drop_latest(self, table: StateTable) -> None:
        latest, table.latest = table.latest, None
        block = latest.owner if latest else None
        if not (latest and block and block.window is latest):
            return
        if block.hash in self._points or latest.resumes or latest.ref_count:
            self._label(block)  # another request has come to want it
        elif block.depth - table.kept_depth < _SPARE_INTERVAL * self.state_blocks:
            return self.pool.forget(latest)
        else:
            self.pool.make_spare(latest)
        table.kept_depth = block.depth


def _table(allocation: SequenceAllocation) -> StateTable:
    assert allocation.state_table
    return allocation.state_table
