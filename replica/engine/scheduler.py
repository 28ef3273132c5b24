"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

from bisect import insort
from operator import attrgetter

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.batch import PrefillChunk, ScheduledBatch, ScheduledSequence
from replica.engine.policies.fair_shares import FairShares
from replica.engine.policies.interface import Candidate, SchedulingPolicy
from replica.engine.policies.shortest_first import SHORT_SHARE, ShortestFirst, short_candidates
from replica.engine.request_queue import TenantQueues
from replica.engine.sequence import Sequence, SequenceAllocation, SequenceStatus, Share
from replica.engine.speculation import reserve_draft_tokens
from replica.engine.step_cost import StepCostModel
from replica.protocol.steps import NewRequestData
from replica.settings import Settings

# Each choice of a request brings the worker its own copy of the prompt, the bias and the grammar.
_MAX_NEW_REQUEST_BYTES = 4 << 20  # in one step


class Scheduler:
    """It is the `BatchBuilder` of its policy."""

    def __init__(self, settings: Settings, kv: KVCacheManager, cost: StepCostModel) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting = TenantQueues()
        self.preemptions = 0
        self._settings, self._kv, self._cost = settings, kv, cost
        self.policy: SchedulingPolicy = (
            FairShares(self, kv, cost, settings.max_num_batched_tokens)
            if settings.tenants_file
            else ShortestFirst(self, kv, cost)
        )

    def schedule(self) -> ScheduledBatch:
        """Choose the next step's tokens, which may be none."""
        batch = ScheduledBatch()
        self.policy.fill(batch)
        batch.sequences += batch.prefill_sequences
        reserve_draft_tokens(batch, self._kv, self._settings)
        return batch

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. One that has been given an allocation runs, and any other waits."""
        if sequence.allocation:
            sequence.status = SequenceStatus.RUNNING
            insort(self.running, sequence, key=attrgetter("order"))
        else:
            sequence.status = SequenceStatus.WAITING
            self.waiting.append(sequence)

    def pause(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        sequence.status = SequenceStatus.PAUSED

    def finish(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        self._kv.free(sequence)
        sequence.status = SequenceStatus.FINISHED

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence.status is SequenceStatus.RUNNING:
            self.running.remove(sequence)
        elif sequence.status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence, batch: ScheduledBatch) -> None:
        """Its full blocks stay in the prefix cache, so it may have little to compute again."""
        kept = [s for s in batch.sequences if s.sequence is not sequence]
        batch.num_tokens -= len(batch.sequences) - len(kept)
        batch.sequences[:] = kept
        self._dequeue(sequence)
        self._kv.free(sequence)
        sequence.hash_up_to(len(sequence.tokens), self._kv.block_size)
        sequence.status = SequenceStatus.WAITING
        self.waiting.prepend(sequence)
        self.preemptions += 1

    def add_decodes(self, batch: ScheduledBatch, sequences: list[Sequence]) -> None:
        """This runs for every sequence at every step, so its usual path calls no method."""
        kv, size, scheduled, positions = self._kv, self._kv.block_size, batch.sequences, 0
        before = len(scheduled)
        for sequence in sequences:
            allocation = sequence.allocation
            if allocation is None:  # preempted for another
                continue
            start = allocation.num_scheduled_tokens
            if start < allocation.prefill_end:
                if kv.is_stalled(allocation) and self._make_room(sequence, kv.growth - 1, batch):
                    kv.fit_chunk(allocation, 1, reserve=0)
                continue
            if len(sequence.tokens) + allocation.num_pending_outputs >= sequence.max_length:
                continue
            if start == len(allocation.block_table) * size:
                if allocation.num_pending_outputs > 1 and kv.pool.available < kv.growth:
                    continue  # the room that was reserved for a draft may yet come back
                if not self._make_room(sequence, kv.growth, batch):
                    continue
                kv.grow(allocation)
            allocation.num_scheduled_tokens = start + 1
            allocation.num_pending_outputs += 1
            scheduled.append(ScheduledSequence(sequence, allocation, start, start + 1, 1))
            positions += start
        batch.num_tokens = len(scheduled) + sum(chunk.num_tokens for chunk in batch.prefills)
        work = self._cost.decode_work(max(0, len(scheduled) - before), positions)
        batch.work += work
        batch.decode_work += work

    def _make_room(self, sequence: Sequence, blocks: int, batch: ScheduledBatch) -> bool:
        """Preempt until these blocks are available. Return False if `sequence` had to go."""
        kv, group = self._kv, sequence.request.namespace.group
        while sequence.allocation and kv.pool.available < blocks + kv.reserved_for_others(sequence):
            # The step cannot take back a prefill, or a sequence that it brings to the worker.
            kept = {s.allocation.slot for s in batch.prefill_sequences}
            kept |= {new.slot for new in batch.new_requests}
            others = [s for s in self.running if s.allocation and s.allocation.slot not in kept]
            if kv.pool.available >= blocks:  # but as others' share of the cache
                others = [s for s in others if s.request.namespace.group == group]
            self.preempt(self.policy.victim_for_decode(others), batch)
        return sequence.status is SequenceStatus.RUNNING

    def add_prefills(
        self, batch: ScheduledBatch, candidates: list[Candidate], work: float
    ) -> Candidate | None:
        if not candidates:
            return None
        max_tokens, short = self._settings.max_num_batched_tokens, short_candidates(candidates)
        max_work, reserved = batch.work + work, SHORT_SHARE if short else 0
        reserved_tokens = int(reserved * (max_tokens - batch.num_tokens))
        blocked = self._fill(
            batch, candidates, max_tokens - reserved_tokens, max_work - reserved * work
        )
        if short:
            # The smallest chunk of a long prefill may have taken more than was meant for it.
            max_work = max(max_work, batch.work + reserved * work)
            scheduled = {s.sequence for s in batch.prefill_sequences}
            rest = [c for c in short if c.sequence not in scheduled and c is not blocked]
            self._fill(batch, rest, max_tokens, max_work, passing=blocked)
        return blocked

    def _fill(
        self,
        batch: ScheduledBatch,
        candidates: list[Candidate],
        max_tokens: int,
        max_work: float,
        passing: Candidate | None = None,
    ) -> Candidate | None:
        """Add prefills up to these totals. Return the candidate that holds up the queue, if any."""
        blocked, without_room = None, set[Share]()
        for candidate in candidates:
            if batch.num_tokens >= max_tokens or batch.work >= max_work:
                break
            sequence = candidate.sequence
            if sequence.status is SequenceStatus.WAITING:
                if blocked or sequence.share in without_room:
                    continue
                if self._kv.is_next_block_pending(sequence):
                    continue
                if not self._has_adapter_slot(sequence, batch):
                    continue
                if passing and not self.policy.may_pass(sequence, passing):
                    break
                if batch.new_request_bytes > _MAX_NEW_REQUEST_BYTES:
                    break
                if not self._admit(batch, candidate):
                    without_room.add(sequence.share)
                    # Unless its request is running, those behind wait, or they could starve it.
                    if all(other.share is not sequence.share for other in self.running):
                        blocked = candidate
            allocation = sequence.allocation
            # While its blocks come from the host, it would hold up the others in the step.
            if allocation is None or (batch.num_tokens and self._kv.is_loading(allocation)):
                continue
            fitting = self._cost.chunk(allocation.num_scheduled_tokens, max_work - batch.work)
            tokens = min(allocation.remaining_prefill, max_tokens - batch.num_tokens, fitting)
            for_others = (len(self.running) - 1) * self._kv.growth
            for_others += self._kv.reserved_for_others(sequence)
            if not (tokens := self._kv.fit_chunk(allocation, tokens, for_others)):
                continue
            self._add_prefill(batch, sequence, allocation, tokens)
            if allocation.remaining_prefill:
                break
        return blocked

    def _has_adapter_slot(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        """While one waits for a slot, those behind it start unless they would keep that slot."""
        adapters = self._kv.adapters
        if not adapters.has_room(sequence.adapter):
            batch.draining_adapter = adapters.least_used()
            return False
        return sequence.adapter != batch.draining_adapter

    def _admit(self, batch: ScheduledBatch, candidate: Candidate) -> bool:
        """Start a waiting sequence, if there is room for all of its tokens or room can be made."""
        sequence, kv = candidate.sequence, self._kv
        # Leave each running sequence a block to grow into, or this one would soon be preempted.
        if not kv.has_room(
            needed := kv.blocks_to_allocate(sequence) + len(self.running) * kv.growth
        ):
            decodes = [s.sequence for s in batch.sequences]
            for victim in self.policy.victims_for(candidate, decodes, needed - kv.pool.available):
                self.preempt(victim, batch)
        if not (allocation := kv.allocate(sequence, reserve=len(self.running) * kv.growth)):
            return False
        self._dequeue(sequence)
        self.add(sequence)
        batch.add_new_request(_new_request_data(sequence, allocation, kv.block_size))
        return True

    def _add_prefill(
        self, batch: ScheduledBatch, sequence: Sequence, allocation: SequenceAllocation, tokens: int
    ) -> None:
        start = allocation.num_scheduled_tokens
        allocation.num_scheduled_tokens += tokens
        outputs = 0 if allocation.remaining_prefill else 1
        allocation.num_pending_outputs += outputs
        batch.prefill_sequences.append(
            ScheduledSequence(sequence, allocation, start, start + tokens, outputs)
        )
        batch.prefills.append(PrefillChunk(start, tokens))
        batch.num_tokens += tokens
        batch.work += self._cost.work(start, tokens)
        sequence.share.prefilled_tokens += tokens


def _new_request_data(
    sequence: Sequence, allocation: SequenceAllocation, block_size: int
) -> NewRequestData:
    request, sampling = sequence.request, sequence.request.sampling
    if sequence.prompt_logprobs is None:
        sampling = sampling._replace(prompt_logprobs=None)
    length, start = len(request.prompt), allocation.num_scheduled_tokens
    return NewRequestData(
        slot=allocation.slot,
        tokens=sequence.tokens[:],
        prompt_length=length,
        num_computed_tokens=start,
        num_shared_tokens=allocation.num_cached_blocks * block_size,
        choice=sequence.choice,
        sampling=sampling,
        embeds=request.embeds[min(start, length - 1) * (len(request.embeds) // length) :],
        adapter_slot=allocation.adapter_slot,
    )
