"""Gives sequences their slots and blocks, and adds the blocks they fill to the prefix cache."""

from bisect import bisect_left
from collections import abc
from dataclasses import replace
from operator import attrgetter

from replica.engine.allocation.adapter_pool import AdapterPool
from replica.engine.batch import ScheduledBatch
from replica.engine.sequence import ExpectedHit, Sequence, SequenceAllocation
from replica.kv_cache.block_pool import BlockPool
from replica.protocol.block_hashes import BlockHash, summary_keys
from replica.protocol.requests import GenerationRequest
from replica.protocol.steps import SchedulerOutput
from replica.settings import Settings


class KVCacheManager:
    def __init__(self, settings: Settings, pool: BlockPool) -> None:
        self.pool, self.block_size = pool, settings.block_size
        self.growth = 1 + pool.shape.groups  # what `grow` takes from the pool
        self.state_blocks = 0  # that a sequence takes whatever its length
        self._announced: dict[str, list[int]] = {}  # summary keys, by request
        # Blocks that a sequence is computing or a copy is fetching, each with its owner. Others
        # that need one wait for it, so that a prompt is computed once.
        self.pending_blocks: dict[BlockHash, object] = {}
        max_tokens = settings.max_num_batched_tokens
        self.num_slots = min(settings.max_num_seqs, max_tokens)
        self._free_slots = list(reversed(range(self.num_slots)))
        self.adapters = AdapterPool(settings.max_loras)
        # Changes that the next step tells the worker of.
        self._freed_slots: list[int] = []
        self._forks: dict[int, tuple[int, int, int]] = {}  # by slot
        # Blocks are offloaded ahead of need, so that a step does not wait for their copies.
        headroom = min(-(-2 * max_tokens // self.block_size), pool.total // 32)
        self._offload_headroom = headroom if pool.host_total else 0

    @property
    def max_tokens(self) -> int:
        """The longest sequence that fits."""
        return self.pool.total * self.block_size

    @property
    def num_allocations(self) -> int:
        return self.num_slots - len(self._free_slots)

    def reusable_blocks(self, tokens: int) -> int:
        """The most blocks that a prompt of this length can take from a cache."""
        return tokens // self.block_size

    def add_request(self, request: GenerationRequest, hashes: abc.Sequence[BlockHash]) -> int:
        """Let routers see an accepted prompt before it is computed.

        Return how many of its blocks are cached, or will be once earlier requests have run.
        """
        pool, keys = self.pool, summary_keys(hashes)
        coming = max((depth for key, depth in keys.items() if key in pool.summary), default=0)
        self._announce(request, [*keys])
        matched = pool.match(hashes)
        return coming if coming > matched else pool.resumable(hashes, matched)

    def remove_request(self, request_id: str) -> None:
        self.pool.summary.remove(self._announced.pop(request_id))

    def _announce(self, request: GenerationRequest, keys: list[int]) -> None:
        self._announced[request.id] = keys
        self.pool.summary.add(keys)
        if self.pool.shares:
            self.pool.shares.on_arrival(request)

    def reserved_for_others(self, sequence: Sequence) -> int:
        """The available blocks that it must leave, since they are other tenants' share.

        A tenant's only sequence may take any, or one that is longer than its share would never run.
        """
        if not (shares := self.pool.shares):
            return 0
        account = shares.account_of(sequence.request)
        siblings = account.sequences - (1 if sequence.allocation else 0)
        return shares.reserved_from(account) if siblings else 0

    def has_room(self, blocks: int) -> bool:
        """Whether a slot and this many blocks can be had."""
        return bool(self._free_slots) and self.pool.available >= blocks

    def num_blocks(self, sequence: Sequence) -> int:
        """The blocks that its tokens so far take."""
        return self._table_length(sequence)

    def _table_length(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def match(self, sequence: Sequence) -> int:
        """Count the sequence's leading blocks that are in the prefix cache."""
        sequence.num_matched_blocks = self.pool.match(sequence.hashes, sequence.num_matched_blocks)
        return sequence.num_matched_blocks

    def is_next_block_pending(self, sequence: Sequence) -> bool:
        matched = self.match(sequence)
        return matched < len(sequence.hashes) and sequence.hashes[matched] in self.pending_blocks

    def is_loading(self, allocation: SequenceAllocation) -> bool:
        """Whether some of its blocks are still on their way from host memory."""
        return allocation.ready_after > self.pool.transfers.num_done

    def blocks_to_allocate(self, sequence: Sequence) -> int:
        """How many of the pool's available blocks a waiting sequence would take, or must leave."""
        shared = sequence.hashes[: self.match(sequence)]
        taken = self._table_length(sequence) - len(shared) + self.pool.count_unreferenced(shared)
        return taken + self.reserved_for_others(sequence)

    def num_unshared_blocks(self, sequence: Sequence) -> int:
        """How many blocks freeing it would make available. Shared ones come first in a table."""
        table = sequence.allocation.block_table if sequence.allocation else []
        return len(table) - bisect_left(table, True, key=lambda block: block.ref_count == 1)

    def allocate(self, sequence: Sequence, reserve: int) -> SequenceAllocation | None:
        """Give a sequence blocks for all of its tokens, if `reserve` blocks would remain.

        The caller has made sure that there is room for its adapter.
        """
        if not self.has_room(self.blocks_to_allocate(sequence) + reserve):
            return None
        sequence.allocation = self._allocate(sequence, self.match(sequence))
        return sequence.allocation

    def _allocate(self, sequence: Sequence, matched: int) -> SequenceAllocation:
        pool, length = self.pool, len(sequence.tokens)
        shared, missing = sequence.hashes[:matched], sequence.hashes[matched:]
        num_new = self._table_length(sequence) - matched
        found = pool.acquire(shared)
        pool.retention.on_use(found, sequence.request.retention)
        ready_after = max(map(attrgetter("ready_after"), found), default=0)
        account = None
        if pool.shares:
            pool.shares.claim(found, account := pool.shares.account_of(sequence.request))
            account.sequences += 1
        block_table = found + [pool.allocate(account) for _ in range(num_new)]
        self.pending_blocks.update(dict.fromkeys(missing, sequence))

        position = sequence.first_position(matched * self.block_size)
        if sequence.num_hit_tokens is None:
            pool.eviction.on_admit(found)
            sequence.num_hit_tokens = min(position, len(sequence.request.prompt) - 1)
        return SequenceAllocation(
            slot=self._free_slots.pop(),
            block_table=block_table,
            num_cached_blocks=matched,
            prefill_end=length,
            num_scheduled_tokens=position,
            ready_after=ready_after,
            adapter_slot=self.adapters.acquire(sequence.adapter),
            account=account,
        )

    def grow(self, allocation: SequenceAllocation) -> None:
        """Make room for another block of generated tokens."""
        allocation.block_table.append(self.pool.allocate(allocation.account))

    def fit_chunk(self, allocation: SequenceAllocation, tokens: int, reserve: int) -> int:
        """Make room to prefill these tokens. Return how many fit if `reserve` blocks remain."""
        return tokens

    def is_stalled(self, allocation: SequenceAllocation) -> bool:
        """True if a prefill has no room for its next token, and no step in flight will free any."""
        return False

    def cache_full_blocks(
        self, sequence: Sequence, allocation: SequenceAllocation, num_computed_tokens: int
    ) -> None:
        """Add the blocks that a finished step has filled to the prefix cache."""
        sequence.hash_up_to(num_computed_tokens, self.block_size)
        table = allocation.block_table
        for index in range(allocation.num_cached_blocks, num_computed_tokens // self.block_size):
            own, block_hash = table[index], sequence.hashes[index]
            table[index] = self.pool.cache_block(
                own, block_hash, table[index - 1] if index else None
            )
            if table[index] is not own:  # an equal block was there, and is used in its place
                allocation.num_synced_blocks = min(allocation.num_synced_blocks, index)
            self.pending_blocks.pop(block_hash, None)
            allocation.num_cached_blocks = index + 1

    def free(self, sequence: Sequence) -> None:
        """Free a sequence's slot and blocks at once, if it has any.

        A step in flight may still write to them. That is safe because the worker runs steps in
        order: whoever gets a block next writes it later.
        """
        allocation, sequence.allocation = sequence.allocation, None
        if allocation is None:
            return
        for block_hash in sequence.hashes[allocation.num_cached_blocks :]:
            if self.pending_blocks.get(block_hash) is sequence:
                del self.pending_blocks[block_hash]
        sequence.expected_hit = ExpectedHit()
        cached = allocation.block_table[: allocation.num_cached_blocks]
        prompt_blocks = len(sequence.request.prompt) // self.block_size
        self.pool.eviction.on_free(cached, prompt_blocks, sequence.request.is_agent_turn)
        self.pool.retention.on_use(cached, sequence.request.retention)
        self.pool.free(allocation.block_table)
        self.adapters.release(sequence.adapter)
        if allocation.account:
            allocation.account.sequences -= 1
        self._forks.pop(allocation.slot, None)
        self._freed_slots.append(allocation.slot)
        self._free_slots.append(allocation.slot)

    def fork(self, parent: Sequence, children: list[Sequence], reserve: int) -> None:
        """Pass a beam's computed tokens on to its children, each of which has one token more.

        The first takes the parent's allocation. The others share its full blocks and get a copy
        of its partial one, for as long as a block would remain for each and `reserve` more.
        """
        source, parent.allocation = parent.allocation, None
        if source is None:
            return
        for index, child in enumerate(children):
            needed = reserve + (index + 1) * self.growth + self.state_blocks
            if index and not self.has_room(needed):
                return
            child.allocation = self._copy(parent, source) if index else source
            slot = child.allocation.slot
            self._forks[slot] = slot, source.slot, child.tokens[-1]

    def _copy(self, parent: Sequence, source: SequenceAllocation) -> SequenceAllocation:
        table = self.pool.acquire(parent.hashes[: source.num_cached_blocks])
        for partial in source.block_table[source.num_cached_blocks :]:
            table.append(self.pool.allocate(source.account))
            self.pool.transfers.move(partial.id, table[-1].id)
        synced = min(source.num_synced_blocks, source.num_cached_blocks)
        slot = self._free_slots.pop()
        self.adapters.acquire(parent.adapter)
        if source.account:
            source.account.sequences += 1
        return replace(source, slot=slot, block_table=table, num_synced_blocks=synced)

    def check(self, allocations: list[SequenceAllocation]) -> None:
        self.pool.check(allocation.block_table for allocation in allocations)
        self.adapters.check([allocation.adapter_slot for allocation in allocations])

    def finish_step(self, step: SchedulerOutput, batch: ScheduledBatch) -> SchedulerOutput:
        """Add what the worker has yet to be told of slots, block tables and transfers."""
        updates = []
        for scheduled in batch.sequences:
            allocation = scheduled.allocation
            table, synced = allocation.block_table, allocation.num_synced_blocks
            if synced < len(table):
                updates.append((allocation.slot, synced, [block.id for block in table[synced:]]))
                allocation.num_synced_blocks = len(table)
        freed_slots, forks = self._freed_slots, [*self._forks.values()]
        self._freed_slots, self._forks = [], {}
        self.pool.keep_free(self._offload_headroom)
        return step._replace(
            freed_slots=freed_slots,
            block_table_updates=updates,
            transfers=self.pool.transfers.take(),
            forks=forks,
            adapter_loads=self.adapters.take_loads(),
        )
