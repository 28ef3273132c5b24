"""Eviction policies: which of the cached blocks that no sequence uses is the first to go."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from itertools import groupby, islice

from replica.kv_cache.blocks import Block, BlockRun
from replica.kv_cache.return_times import ReturnTimes, Wait
from replica.protocol.block_hashes import BlockHash

# A run's reuse class. All blocks of a turn that may have called a tool are one run, so that a
# session is evicted whole. Others are classed by how often they were hit, or if never, by origin.
_TOOL_CALL, _TURN_END, _MOVED, _OUTPUT = range(4)
_HIT, _USES = 4, (2, 4, 16)  # the first class of hit blocks, and the bounds between those classes
_NEW_PROMPT, _NEW_TOKENS = 8, (512, 2048, 8192)  # each size: with or without a longer hit
_NUM_CLASSES = 16
_PRIOR_ODDS = {_TOOL_CALL: 4.0, _TURN_END: 0.25}  # of a return, against the average class
_WANTED_S = 30.0  # for which blocks that a waiting request needs are evicted last
_WANTED_RANK = 1e9
_RERANK_S = 0.5
_MAX_SAMPLE = 1024  # of the runs that wait, for an estimate


class LeastRecentlyUsed:
    """Its clock counts the blocks that sequences have freed."""

    def __init__(self) -> None:
        self._now = 0

    def on_arrival(self, hashes: Sequence[BlockHash]) -> None:
        """A request with this prompt has joined the queue."""

    def on_admit(self, found: Sequence[Block]) -> None:
        """A request is admitted, with cache hits on the blocks `found`."""
        for block in found:
            block.uses += 1

    def on_free(self, blocks: Sequence[Block], prompt_blocks: int, is_agent_turn: bool) -> None:
        """A sequence is about to free its blocks. `blocks` are those in the prefix tree."""
        self._now += len(blocks)
        for block in blocks:
            block.last_used = self._now

    def on_evict(self, block: Block) -> None:
        """A block has left the last tier."""

    def on_session_end(self, block: Block, moved: bool) -> None:
        """The turn that last used this block called no tool, or the next has `moved` away."""

    def rank(self, block: Block) -> float:
        """The block with the lowest rank is evicted first."""
        return block.last_used

    def hit_rate(self, block: Block) -> float:
        """How often an unused block should be hit, in a unit of the policy's own."""
        return 1 / (1 + self._now - block.last_used)

    def advance(self) -> bool:
        """Call it before evicting. True if ranks have changed, and must be asked for again."""
        return False


class ReturnTimeEviction(LeastRecentlyUsed):
    """Evicts the blocks that should get the fewest hits for each second that they are kept.

    That follows from when blocks of their class and age have been hit again, which it learns.
    With nothing learned, older blocks are worth less, as in LRU.
    """

    def __init__(self, block_size: int, clock: Callable[[], float]) -> None:
        super().__init__()
        self._block_size, self._clock = block_size, clock
        self._returns = ReturnTimes([_PRIOR_ODDS.get(n, 1.0) for n in range(_NUM_CLASSES)])
        # The runs that have not been hit again, each by the block that a hit must reach.
        self._runs: dict[BlockHash, BlockRun] = {}
        self._ranked_at, self._epoch, self._new_runs = clock(), 0, 0

    def on_arrival(self, hashes: Sequence[BlockHash]) -> None:
        now, runs = self._clock(), self._runs
        for block_hash in filter(runs.__contains__, hashes):
            run = runs.pop(block_hash)
            self._returns.observe(_wait_of(run, now, returned=True))
            run.wanted_until, run.epoch = now + _WANTED_S, -1

    def on_admit(self, found: Sequence[Block]) -> None:
        super().on_admit(found)
        if found and (run := found[-1].run):  # the prompt does not want the rest of it
            run.wanted_until, run.epoch = -math.inf, -1

    def on_free(self, blocks: Sequence[Block], prompt_blocks: int, is_agent_turn: bool) -> None:
        super().on_free(blocks, prompt_blocks, is_agent_turn)
        idle = [block for block in blocks if block.ref_count == 1]
        if is_agent_turn and idle:
            # An agent's next turn has all but the end of this one's prompt.
            return self._add_run(_TOOL_CALL, idle, max(0, prompt_blocks - 1 - idle[0].depth))
        new_blocks = sum(not block.uses for block in idle if block.depth <= prompt_blocks)
        # A short addition to a cached prefix suggests a conversation, and a long one a document.
        size_bucket = bisect(_NEW_TOKENS, new_blocks * self._block_size)
        new_prompt = _NEW_PROMPT + 2 * size_bucket + (2 * new_blocks < prompt_blocks)

        def class_of(block: Block) -> int:
            if block.uses:
                return _HIT + bisect(_USES, block.uses)
            return new_prompt if block.depth <= prompt_blocks else _OUTPUT

        for reuse_class, group in groupby(idle, class_of):
            members = list(group)
            self._add_run(reuse_class, members, (len(members) - 1) // 2)

    def on_evict(self, block: Block) -> None:
        """A request for it would go to any replica now, so its wait is not known beyond this."""
        if run := self._runs.pop(block.hash or b"", None):
            self._returns.observe(_wait_of(run, self._clock()))

    def on_session_end(self, block: Block, moved: bool) -> None:
        if (run := block.run) and run.reuse_class == _TOOL_CALL:
            run.reuse_class, run.epoch = _MOVED if moved else _TURN_END, -1

    def rank(self, block: Block) -> float:
        if (run := block.run) is None or run.reuse_class == _MOVED:
            return 0.0
        if run.epoch != self._epoch:
            age_s = max(0.0, self._ranked_at - run.freed_at)
            run.rank = self._returns.hits_per_second(run.reuse_class, age_s)
            run.rank += _WANTED_RANK * (self._ranked_at < run.wanted_until)
            run.epoch = self._epoch
        return run.rank

    def hit_rate(self, block: Block) -> float:
        return self.rank(block)

    def advance(self) -> bool:
        if 0 <= (now := self._clock()) - self._ranked_at < _RERANK_S:
            return False
        self._ranked_at, self._epoch = now, self._epoch + 1
        if self._new_runs > min(len(self._runs), _MAX_SAMPLE) // 32:
            stride = 1 + len(self._runs) // _MAX_SAMPLE
            sample = islice(self._runs.values(), 0, None, stride)
            self._returns.update([_wait_of(run, now) for run in sample], stride)
            self._new_runs = 0
        return True

    def _add_run(self, reuse_class: int, blocks: Sequence[Block], watched: int) -> None:
        """A prompt counts as a hit on the run if it has the block at the index `watched`."""
        run = BlockRun(reuse_class, self._clock(), len(blocks))
        for block in blocks:
            block.run = run
        self._runs[blocks[min(watched, len(blocks) - 1)].hash or b""] = run
        self._new_runs += 1


def _wait_of(run: BlockRun, now: float, returned: bool = False) -> Wait:
    return run.reuse_class, now - run.freed_at, run.num_blocks, returned
