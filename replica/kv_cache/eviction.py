"""Eviction policies: which of the cached blocks that no sequence uses is the first to go."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import groupby

from replica.kv_cache.blocks import Block, BlockRun
from replica.kv_cache.return_times import MAX_AGE_S, ReturnTimes
from replica.protocol.block_hashes import BlockHash

# A run's reuse class. All blocks of a turn that may have called a tool are one run, so that a
# session is evicted whole. Others are classed by how often they were hit, or if never, by origin.
_TOOL_CALL, _TURN_END, _MOVED, _OUTPUT = range(4)
_USES, _NEW_PROMPT = 4, 8  # the first classes of 4 buckets of uses, and of 2 x 4 of new prompts
_NUM_CLASSES = 16
_PRIOR_ODDS = {_TOOL_CALL: 4.0, _TURN_END: 0.25}  # of a return, against the average class
_MAX_RUNS = 1 << 12  # whose return is watched for, evicted or not
_WANTED_S = 30.0  # for which blocks that a waiting request needs are evicted last
_WANTED_RANK = 1e9
_RERANK_S = 0.5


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

    def on_free(self, blocks: Sequence[Block], prompt_blocks: int, offers_tools: bool) -> None:
        """A sequence is about to free its blocks. `blocks` are those in the prefix tree."""
        self._now += len(blocks)
        for block in blocks:
            block.last_used = self._now

    def on_session_end(self, block: Block, moved: bool) -> None:
        """The turn that last used this block called no tool, or the next has `moved` away."""

    def rank(self, block: Block) -> float:
        """The block with the lowest rank is evicted first."""
        return block.last_used

    def advance(self) -> bool:
        """Call it before evicting. True if ranks have changed, and must be asked for again."""
        return False


class ReturnTimeEviction(LeastRecentlyUsed):
    """Evicts the blocks that would save the least prefill for each second that they are kept.

    That follows from when blocks of their class and age have been hit again, which it learns.
    With nothing learned, older blocks are worth less, as in LRU.
    """

    def __init__(self, block_size: int, crossover: float, clock: Callable[[], float]) -> None:
        super().__init__()
        self._block_size, self._crossover, self._clock = block_size, crossover, clock
        self._returns = ReturnTimes([_PRIOR_ODDS.get(n, 1.0) for n in range(_NUM_CLASSES)])
        # The runs that have not been hit again, by the hash of their middle block. Oldest first.
        self._runs: OrderedDict[BlockHash, BlockRun] = OrderedDict()
        self._ranked_at, self._epoch, self._new_runs = clock(), 0, 0

    def on_arrival(self, hashes: Sequence[BlockHash]) -> None:
        now, runs = self._clock(), self._runs
        for block_hash in filter(runs.__contains__, hashes):
            run = runs.pop(block_hash)
            self._returns.observe(run.reuse_class, now - run.freed_at, returned=True)
            run.wanted_until, run.epoch = now + _WANTED_S, -1

    def on_admit(self, found: Sequence[Block]) -> None:
        super().on_admit(found)
        if found and (run := found[-1].run):  # the prompt does not want the rest of it
            run.wanted_until, run.epoch = -math.inf, -1

    def on_free(self, blocks: Sequence[Block], prompt_blocks: int, offers_tools: bool) -> None:
        super().on_free(blocks, prompt_blocks, offers_tools)
        idle = [block for block in blocks if block.ref_count == 1]
        if not idle:
            return
        new_blocks = sum(not block.uses for block in idle if block.depth <= prompt_blocks)
        # A short addition to a cached prefix suggests a conversation, and a long one a document.
        size_bucket = min((new_blocks * self._block_size // 1024).bit_length() + 1 >> 1, 3)
        new_prompt = _NEW_PROMPT + 2 * size_bucket + (2 * new_blocks < prompt_blocks)

        def class_of(block: Block) -> int:
            if uses := block.uses:
                return _USES + (uses > 1) + (uses > 3) + (uses > 15)
            return new_prompt if block.depth <= prompt_blocks else _OUTPUT

        # Attention makes a long prefix dearer to compute again, token for token.
        cost = 1 + idle[-1].depth * self._block_size / 2 / self._crossover
        for reuse_class, group in [(_TOOL_CALL, idle)] if offers_tools else groupby(idle, class_of):
            run, members = BlockRun(reuse_class, self._clock(), cost), list(group)
            for block in members:
                block.run = run
            self._watch(members[(len(members) - 1) // 2].hash or b"", run)

    def on_session_end(self, block: Block, moved: bool) -> None:
        if (run := block.run) and run.reuse_class == _TOOL_CALL:
            run.reuse_class, run.epoch = _MOVED if moved else _TURN_END, -1

    def rank(self, block: Block) -> float:
        if (run := block.run) is None or run.reuse_class == _MOVED:
            return 0.0
        if run.epoch != self._epoch:
            age_s = max(0.0, self._ranked_at - run.freed_at)
            run.rank = run.cost * self._returns.hits_per_second(run.reuse_class, age_s)
            run.rank += _WANTED_RANK * (self._ranked_at < run.wanted_until)
            run.epoch = self._epoch
        return run.rank

    def advance(self) -> bool:
        if 0 <= (now := self._clock()) - self._ranked_at < _RERANK_S:
            return False
        self._ranked_at, self._epoch = now, self._epoch + 1
        if self._new_runs > len(self._runs) // 32:  # since this visits every run
            self._returns.update([(r.reuse_class, now - r.freed_at) for r in self._runs.values()])
            self._new_runs = 0
        return True

    def _watch(self, key: BlockHash, run: BlockRun) -> None:
        runs, self._new_runs = self._runs, self._new_runs + 1
        runs.pop(key, None)
        runs[key] = run
        while (
            len(runs) > _MAX_RUNS or run.freed_at - next(iter(runs.values())).freed_at > MAX_AGE_S
        ):
            _, old = runs.popitem(last=False)
            self._returns.observe(old.reuse_class, run.freed_at - old.freed_at, returned=False)
