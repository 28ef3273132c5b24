"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

from bisect import insort
from itertools import islice
from operator import attrgetter

from replica.engine.batch import PrefillChunk, ScheduledBatch, ScheduledSequence
from replica.engine.kv_cache_manager import KVCacheManager
from replica.engine.sequence import Sequence, SequenceAllocation, SequenceStatus
from replica.engine.speculation import reserve_draft_tokens
from replica.engine.step_cost import StepCostModel
from replica.protocol.steps import NewRequestData
from replica.settings import Settings

# Shorter prefills go first, but none starves. A request can be overtaken only by those that arrive
# within OVERTAKE_FACTOR times its own prefill time of it, and within MAX_OVERTAKE_S at most.
OVERTAKE_FACTOR = 8
MAX_OVERTAKE_S = 10.0
_MAX_CANDIDATES = 256  # the oldest that wait, so that a long queue does not slow every step


class Scheduler:
    def __init__(self, settings: Settings, kv: KVCacheManager, cost: StepCostModel) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting: dict[Sequence, None] = {}  # an ordered set
        self.preemptions = 0
        self._settings, self._kv, self._cost = settings, kv, cost

    def schedule(self) -> ScheduledBatch:
        """Choose the next step's tokens, which may be none."""
        batch = ScheduledBatch()
        self._schedule_decodes(batch)
        self._schedule_prefills(batch)
        reserve_draft_tokens(batch, self._kv.pool, self._settings)
        return batch

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. One that has been given an allocation runs, and any other waits."""
        if sequence.allocation:
            sequence.status = SequenceStatus.RUNNING
            insort(self.running, sequence, key=attrgetter("order"))
        else:
            sequence.status = SequenceStatus.WAITING
            self.waiting[sequence] = None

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
            del self.waiting[sequence]

    def _preempt(self, sequence: Sequence) -> None:
        """Its full blocks stay in the prefix cache, so it may have little to compute again."""
        self._dequeue(sequence)
        self._kv.free(sequence)
        sequence.hash_up_to(len(sequence.tokens), self._kv.block_size)
        sequence.status = SequenceStatus.WAITING
        self.waiting = {sequence: None} | self.waiting
        self.preemptions += 1

    def _schedule_decodes(self, batch: ScheduledBatch) -> None:
        """This runs for every sequence at every step, so its usual path calls no method."""
        pool, size, scheduled, positions = self._kv.pool, self._kv.block_size, batch.sequences, 0
        for sequence in list(self.running):
            allocation = sequence.allocation
            if allocation is None:  # preempted for an older one, as are all that follow
                break
            start = allocation.num_scheduled_tokens
            if start < allocation.prefill_end:
                continue
            if len(sequence.tokens) + allocation.num_pending_outputs >= sequence.max_length:
                continue
            if start == len(allocation.block_table) * size:
                if allocation.num_pending_outputs > 1 and not pool.available:
                    continue  # the room that was reserved for a draft may yet come back
                while not pool.available and sequence.status is SequenceStatus.RUNNING:
                    self._preempt(self.running[-1])
                if sequence.status is SequenceStatus.WAITING:
                    break
                allocation.block_table.append(pool.allocate())
            allocation.num_scheduled_tokens = start + 1
            allocation.num_pending_outputs += 1
            scheduled.append(ScheduledSequence(sequence, allocation, start, start + 1, 1))
            positions += start
        batch.num_tokens = len(scheduled)
        batch.work = self._cost.decode_work(len(scheduled), positions)

    def _schedule_prefills(self, batch: ScheduledBatch) -> None:
        candidates = [
            sequence
            for sequence in self.running
            if (own := sequence.allocation) and own.num_scheduled_tokens < own.prefill_end
        ]
        if self._kv.has_room(len(self.running)):
            candidates += islice(self.waiting, _MAX_CANDIDATES)
        max_tokens = self._settings.max_num_batched_tokens
        max_work = batch.work + self._cost.prefill_budget(batch.work)
        admitting = True
        for sequence in sorted(candidates, key=self._priority):
            if batch.num_tokens >= max_tokens or batch.work >= max_work:
                return
            waiting = sequence.status is SequenceStatus.WAITING
            if waiting and admitting and not self._kv.is_next_block_pending(sequence):
                # Once one does not fit, those behind it wait too, or they could starve it.
                admitting = self._admit(batch, sequence)
            allocation = sequence.allocation
            # While its blocks come from the host, it would hold up the others in the step.
            if allocation is None or (batch.sequences and self._kv.is_loading(allocation)):
                continue
            fitting = self._cost.chunk(allocation.num_scheduled_tokens, max_work - batch.work)
            tokens = min(allocation.remaining_prefill, max_tokens - batch.num_tokens, fitting)
            self._add_prefill(batch, sequence, allocation, tokens)
            if allocation.remaining_prefill:
                return

    def _priority(self, sequence: Sequence) -> tuple[float, int]:
        """The lowest goes first: the time until which later arrivals may overtake it."""
        if sequence.allocation:
            done = sequence.allocation.num_scheduled_tokens
        elif sequence.prompt_logprobs is None:
            done = self._kv.match(sequence) * self._kv.block_size
        else:
            done = 0
        delay_s = OVERTAKE_FACTOR * (len(sequence.tokens) - done) * self._cost.prefill_s_per_token
        if delay_s > MAX_OVERTAKE_S:
            delay_s = MAX_OVERTAKE_S
        return sequence.arrival + delay_s, sequence.order

    def _admit(self, batch: ScheduledBatch, sequence: Sequence) -> bool:
        """Start a waiting sequence, if there is room for all of its tokens."""
        # Leave each running sequence a block to grow into, or this one would soon be preempted.
        allocation = self._kv.allocate(sequence, reserve=len(self.running))
        if allocation is None:
            return False
        self._dequeue(sequence)
        self.add(sequence)
        request, sampling = sequence.request, sequence.request.sampling
        if sequence.prompt_logprobs is None:
            sampling = sampling._replace(prompt_logprobs=None)
        batch.new_requests.append(
            NewRequestData(
                slot=allocation.slot,
                tokens=list(sequence.tokens),
                prompt_length=len(request.prompt),
                num_computed_tokens=allocation.num_scheduled_tokens,
                num_shared_tokens=allocation.num_cached_blocks * self._kv.block_size,
                choice=sequence.choice,
                sampling=sampling,
                embeds=request.embeds,
            )
        )
        return True

    def _add_prefill(
        self, batch: ScheduledBatch, sequence: Sequence, allocation: SequenceAllocation, tokens: int
    ) -> None:
        start = allocation.num_scheduled_tokens
        allocation.num_scheduled_tokens += tokens
        outputs = 0 if allocation.remaining_prefill else 1
        allocation.num_pending_outputs += outputs
        batch.sequences.append(
            ScheduledSequence(sequence, allocation, start, start + tokens, outputs)
        )
        batch.prefills.append(PrefillChunk(start, tokens))
        batch.num_tokens += tokens
        batch.work += self._cost.work(start, tokens)
