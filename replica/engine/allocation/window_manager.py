"""The KV cache manager of a model whose sliding-window layers free their blocks.

A sequence takes its other blocks when it is admitted, and its window blocks a chunk at a time. It
releases those that have left its window whenever a step's result arrives.
"""

from collections import deque
from dataclasses import replace
from itertools import islice

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.batch import ScheduledBatch
from replica.engine.sequence import Sequence, SequenceAllocation, WindowTable
from replica.kv_cache.blocks import WindowBlocks
from replica.kv_cache.windows.pool import WindowPool
from replica.protocol.steps import SchedulerOutput
from replica.settings import Settings

# Beyond a window, a sequence holds the block that it writes and one that a step in flight has left.
_OVERHANG = 2


class WindowManager(KVCacheManager):
    pool: WindowPool

    def __init__(self, settings: Settings, pool: WindowPool) -> None:
        super().__init__(settings, pool)
        self._groups, self._window = pool.shape
        # The next request may diverge a little before a resume point: in a short question, or
        # where a template writes the end of a turn differently.
        self._kept_before = self._window + max(2, self._window // 4)

    @property
    def max_tokens(self) -> int:
        total, held = self.pool.total, self._window + _OVERHANG
        return self.block_size * max(total // self.growth, total - self._groups * held)

    def num_blocks(self, sequence: Sequence) -> int:
        length = self._table_length(sequence)
        return length + self._groups * min(length, self._window + _OVERHANG)

    def match(self, sequence: Sequence) -> int:
        """Count the leading blocks that it can resume after."""
        matched = super().match(sequence)
        if sequence.prompt_logprobs is not None:  # it needs the window of its first token to redo
            matched = min(matched, len(sequence.prompt_logprobs) // self.block_size)
        return self.pool.resumable(sequence.hashes, matched)

    def is_next_block_pending(self, sequence: Sequence) -> bool:
        """Also if its cached blocks are being extended, which ends with their window cached."""
        if super().is_next_block_pending(sequence):
            return True
        hashes, cached = sequence.hashes, sequence.num_matched_blocks
        return cached < len(hashes) and hashes[cached] in self.pending_blocks

    def blocks_to_allocate(self, sequence: Sequence) -> int:
        matched = self.match(sequence)
        unreferenced = sum(not window.ref_count for window in self._found(sequence, matched))
        new = self._first_end(sequence, matched) - matched
        return super().blocks_to_allocate(sequence) + self._groups * (unreferenced + new)

    def num_unshared_blocks(self, sequence: Sequence) -> int:
        windows = _table(sequence.allocation).blocks if sequence.allocation else ()
        unshared = sum(window.ref_count == 1 for window in windows)
        return super().num_unshared_blocks(sequence) + self._groups * unshared

    def _allocate(self, sequence: Sequence, matched: int) -> SequenceAllocation:
        pool, request, found = self.pool, sequence.request, self._found(sequence, matched)
        start, size = matched - len(found), self.block_size
        ends = len(request.prompt), *(mark.tokens for mark in request.retention)
        resume_points = tuple(min(end, len(request.prompt)) // size for end in ends)
        branches = self._branches(sequence, matched, found)
        table = WindowTable(start, deque(found), start, resume_points, branches)

        for window in found:
            pool.reference(window)
        allocation = super()._allocate(sequence, matched)
        allocation.window_table = table
        for index, block in enumerate(allocation.block_table[:start]):
            if block.window and not self._is_near(index, resume_points + branches):
                pool.make_spare(block.window)
        for window in found:
            pool.restore(window)
            allocation.ready_after = max(allocation.ready_after, window.ready_after)
        self._extend(table, self._first_end(sequence, matched))
        return allocation

    def grow(self, allocation: SequenceAllocation) -> None:
        super().grow(allocation)
        self._extend(_table(allocation), len(allocation.block_table))

    def fit_chunk(self, allocation: SequenceAllocation, tokens: int, reserve: int) -> int:
        table, start = _table(allocation), allocation.num_scheduled_tokens
        affordable = table.end + (self.pool.available - reserve) // self._groups
        self._extend(table, min(-(-(start + tokens) // self.block_size), affordable))
        return min(tokens, table.end * self.block_size - start)

    def is_stalled(self, allocation: SequenceAllocation) -> bool:
        return allocation.num_cached_blocks == _table(allocation).end and (
            allocation.num_scheduled_tokens == allocation.num_cached_blocks * self.block_size
        )

    def cache_full_blocks(
        self, sequence: Sequence, allocation: SequenceAllocation, num_computed_tokens: int
    ) -> None:
        table, before = _table(allocation), allocation.num_cached_blocks
        super().cache_full_blocks(sequence, allocation, num_computed_tokens)
        for index in range(before, allocation.num_cached_blocks):
            own = table.blocks[index - table.start]
            if (cached := self.pool.cache_window(own, allocation.block_table[index])) is not own:
                table.blocks[index - table.start] = cached
                table.num_synced = min(table.num_synced, index)
        while table.start < allocation.num_cached_blocks - self._window:
            self._release_first(table, keep=self._is_near(table.start, table.resume_points))

    def free(self, sequence: Sequence) -> None:
        if sequence.allocation:
            table = _table(sequence.allocation)
            while table.blocks:
                self._release_first(table, keep=True)
        super().free(sequence)

    def _copy(self, parent: Sequence, source: SequenceAllocation) -> SequenceAllocation:
        copy, table, blocks = super()._copy(parent, source), _table(source), deque[WindowBlocks]()
        for window in table.blocks:
            if window.owner:
                self.pool.reference(window)
                blocks.append(window)
                continue
            blocks.append(self.pool.allocate_window())
            for partial, target in zip(window.ids, blocks[-1].ids, strict=True):
                self.pool.transfers.move(partial, target)
        synced = min(table.num_synced, source.num_cached_blocks)
        copy.window_table = replace(table, blocks=blocks, num_synced=synced)
        return copy

    def finish_step(self, step: SchedulerOutput, batch: ScheduledBatch) -> SchedulerOutput:
        updates = []
        for scheduled in batch.sequences:
            table = _table(scheduled.allocation)
            if (first := max(table.num_synced, table.start)) < table.end:
                ids = [n for w in islice(table.blocks, first - table.start, None) for n in w.ids]
                updates.append((scheduled.allocation.slot, first, ids))
                table.num_synced = table.end
        return super().finish_step(step._replace(window_table_updates=updates), batch)

    def check(self, allocations: list[SequenceAllocation]) -> None:
        super().check(allocations)
        self.pool.check_windows(_table(allocation).blocks for allocation in allocations)

    def _found(self, sequence: Sequence, matched: int) -> list[WindowBlocks]:
        blocks = (self.pool.tree[sequence.hashes[n]] for n in self.pool.shape.needed_at(matched))
        return [block.window for block in blocks if block.window]

    def _branches(
        self, sequence: Sequence, matched: int, found: list[WindowBlocks]
    ) -> tuple[int, ...]:
        """Where prompts diverge: by the request's word, at a pin's end, or as it shows itself."""
        request, size, cached = sequence.request, self.block_size, sequence.num_matched_blocks
        branches = [tokens // size for tokens in request.branch_points]
        prompt_blocks = len(request.prompt) // size
        if prompt_blocks and sequence.hashes[prompt_blocks - 1] in self.pool.pinned:
            branches.append(prompt_blocks)
        if sequence.num_hit_tokens is None and sequence.prompt_logprobs is None:
            if cached > matched:  # it has missed for want of window blocks
                branches.append(cached)
            if found and not sequence.choice:
                found[-1].resumes += 1
                if found[-1].resumes > 1:  # a session resumes at each point only once
                    branches.append(matched)
        return tuple(branches)

    def _first_end(self, sequence: Sequence, matched: int) -> int:
        """It is admitted with as many window blocks as it needs to finish, a block at a time."""
        return min(self._table_length(sequence), max(matched, self._window) + _OVERHANG)

    def _extend(self, table: WindowTable, end: int) -> None:
        table.blocks += [self.pool.allocate_window() for _ in range(table.end, end)]

    def _is_near(self, index: int, points: tuple[int, ...]) -> bool:
        return any(point - self._kept_before <= index < point for point in points)

    def _release_first(self, table: WindowTable, keep: bool) -> None:
        window = table.blocks.popleft()
        window.is_branch |= self._is_near(table.start, table.branches)
        self.pool.release(window, keep)
        table.start += 1


def _table(allocation: SequenceAllocation) -> WindowTable:
    assert allocation.window_table
    return allocation.window_table
