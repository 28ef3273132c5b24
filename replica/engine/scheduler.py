"""Decides what each step computes: continuous batching, chunked prefill and preemption."""

from bisect import insort
from dataclasses import dataclass, field, replace
from itertools import islice

from replica.engine.sequence import Sequence, SequenceAllocation
from replica.engine.step_cost import StepCostModel
from replica.kv_cache.block_pool import BlockPool
from replica.protocol import BlockHash
from replica.settings import Settings
from replica.steps import NewRequestData, SchedulerOutput, max_logit_rows

# Shorter prefills go first. A request lets later ones pass for PATIENCE times its own prefill
# time, and never for more than MAX_OVERTAKE_S: nothing that arrives after that starts before it.
PATIENCE = 8
MAX_OVERTAKE_S = 10.0
_CONSIDERED = 256  # the oldest that wait, so that a long queue does not slow every step


@dataclass(slots=True)
class ScheduledSequence:
    sequence: Sequence
    seat: SequenceAllocation
    start: int
    end: int
    samples: int  # the most tokens that it brings


@dataclass
class ScheduledBatch:
    runs: list[ScheduledSequence] = field(default_factory=list)
    admitted: list[NewRequestData] = field(default_factory=list)
    tokens: int = 0
    prefills: list[tuple[int, int]] = field(default_factory=list)  # first position, and length
    work: float = 0.0
    transfers: int = 0  # asked for, up to this step


class Scheduler:
    def __init__(self, settings: Settings, cache: BlockPool, pace: StepCostModel) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting: dict[Sequence, None] = {}
        self.preemptions = 0
        self._cache, self._pace = cache, pace
        self._block_size, self._max_tokens = settings.block_size, settings.max_num_batched_tokens
        self._max_drafts, self._max_rows = settings.speculative_tokens, max_logit_rows(settings)
        self._free_slots = list(reversed(range(min(settings.max_num_seqs, self._max_tokens))))
        self._released: list[int] = []  # slots that the worker has yet to hear of
        self._forks: dict[int, tuple[int, int, int]] = {}  # likewise, by slot
        self.claims: dict[BlockHash, object] = {}  # who is computing, or copying, which block
        # Evicted ahead of need, so that a step does not wait for their copies to the host.
        ahead = min(-(-2 * self._max_tokens // self._block_size), cache.total // 32)
        self._kept_free = ahead if cache.host_total else 0

    def schedule(self) -> tuple[ScheduledBatch, SchedulerOutput] | None:
        plan = ScheduledBatch()
        self._plan_decodes(plan)
        self._plan_prefills(plan)
        if not (plan.runs or self._cache.transfers):
            return None
        # With a prefill or a full batch, the step has no arithmetic to spare.
        if 0 < len(plan.runs) < self._max_rows and not plan.prefills:
            self._grant_drafts(plan)
        tables = []
        for run in plan.runs:
            if (seat := run.seat).synced < len(seat.blocks):
                tables.append((seat.slot, seat.synced, [b.id for b in seat.blocks[seat.synced :]]))
                seat.synced = len(seat.blocks)
        released, self._released = self._released, []
        runs = [(run.seat.slot, run.end - run.start) for run in plan.runs]
        self._cache.keep_free(self._kept_free)
        plan.transfers = self._cache.transfers.asked
        forks, self._forks = [*self._forks.values()], {}
        return plan, SchedulerOutput(
            released, plan.admitted, tables, runs, self._cache.transfers.take(), forks
        )

    def publish(self, sequence: Sequence, seat: SequenceAllocation, computed: int) -> None:
        """Share the blocks that a committed step has filled."""
        sequence.hash_up_to(computed, self._block_size)
        for index in range(seat.published, computed // self._block_size):
            own, block_hash = seat.blocks[index], sequence.hashes[index]
            parent = seat.blocks[index - 1] if index else None
            seat.blocks[index] = self._cache.publish(own, block_hash, parent)
            if seat.blocks[index] is not own:
                seat.synced = min(seat.synced, index)
            self.claims.pop(block_hash, None)
            seat.published = index + 1

    def remove(self, sequence: Sequence) -> None:
        if sequence.seat is None:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self.unseat(sequence)

    def fork(self, parent: Sequence, children: list[Sequence]) -> None:
        """The first child takes over a seat whose tokens are all computed.

        The others share its whole blocks and get a copy of the last, or else wait for a seat.
        """
        seat, parent.seat, cache = parent.seat, None, self._cache
        for child in children:
            spare = self._free_slots and cache.available > len(self.running)
            if seat is None or not (spare or child is children[0]):
                self.waiting[child] = None
                continue
            child.seat = seat
            if child is not children[0]:
                blocks = cache.acquire(parent.hashes[: seat.published])
                for partial in seat.blocks[seat.published :]:
                    blocks.append(cache.allocate())
                    cache.transfers.move(partial.id, blocks[-1].id)
                slot, synced = self._free_slots.pop(), min(seat.synced, seat.published)
                child.seat = replace(seat, slot=slot, blocks=blocks, synced=synced)
            self._forks[child.seat.slot] = child.seat.slot, seat.slot, child.tokens[-1]
            insort(self.running, child, key=lambda s: s.order)

    def unseat(self, sequence: Sequence) -> None:
        """Free a sequence's blocks at once.

        A step in flight may still write to them. That is safe because the worker runs steps in
        order: whoever gets a block next writes it later.
        """
        seat, sequence.seat = sequence.seat, None
        if seat is None:
            return
        for block_hash in sequence.hashes[seat.published :]:
            if self.claims.get(block_hash) is sequence:
                del self.claims[block_hash]
        prompt_blocks = len(sequence.request.prompt) // self._block_size
        self._cache.rule.leave(seat.blocks[: seat.published], sequence.visit, prompt_blocks)
        self._cache.release(seat.blocks)
        self._forks.pop(seat.slot, None)
        self._released.append(seat.slot)
        self._free_slots.append(seat.slot)

    def _plan_decodes(self, plan: ScheduledBatch) -> None:
        """This runs for every sequence at every step, so its usual path calls no method."""
        runs, size, positions = plan.runs, self._block_size, 0
        for sequence in list(self.running):
            seat = sequence.seat
            if seat is None or (start := seat.scheduled) < seat.prefill_end:
                continue
            if len(sequence.tokens) + seat.sampling >= sequence.max_length:
                continue
            if start == len(seat.blocks) * size:
                if seat.sampling > 1 and not self._cache.available:
                    continue  # the room granted for a draft may yet come back
                while not self._cache.available and sequence.seat:
                    self._preempt(self.running[-1])
                if sequence.seat is None:
                    break
                seat.blocks.append(self._cache.allocate())
            seat.scheduled = start + 1
            seat.sampling += 1
            runs.append(ScheduledSequence(sequence, seat, start, start + 1, 1))
            positions += start
        plan.tokens = len(runs)
        plan.work = self._pace.decode_work(len(runs), positions)

    def _grant_drafts(self, plan: ScheduledBatch) -> None:
        """Give each decode room for a draft, from blocks that nobody is short of."""
        most, size = min(self._max_drafts, self._max_tokens // plan.tokens - 1), self._block_size
        for run in plan.runs if most else ():
            sequence, seat = run.sequence, run.seat
            # One token is left over, or the next step would have to wait for this one's result.
            granted = sequence.max_length - len(sequence.tokens) - seat.sampling - 1
            if granted > most:
                granted = most
            while granted > (room := len(seat.blocks) * size - run.end):
                if self._cache.available > len(plan.runs):
                    seat.blocks.append(self._cache.allocate())
                else:
                    granted = room
            if granted > 0:
                seat.scheduled = run.end = run.end + granted
                seat.sampling, run.samples = seat.sampling + granted, 1 + granted

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.hash_up_to(len(sequence.tokens), self._block_size)
        self.waiting = {sequence: None} | self.waiting
        self.preemptions += 1

    def _plan_prefills(self, plan: ScheduledBatch) -> None:
        queue = [s for s in self.running if s.seat and s.seat.scheduled < s.seat.prefill_end]
        if self._free_slots and self._cache.available >= len(self.running):
            queue += islice(self.waiting, _CONSIDERED)
        limit, admitting = plan.work + self._pace.prefill_budget(plan.work), True
        transfers = self._cache.transfers
        for sequence in sorted(queue, key=self._turn):
            if plan.tokens >= self._max_tokens or plan.work >= limit:
                return
            if sequence.seat is None and admitting and not self._awaits_block(sequence):
                # Once one does not fit, those behind it wait too, or they could starve it.
                admitting = self._admit(plan, sequence)
            # While its blocks come from the host, it would hold up the others in the step.
            if (seat := sequence.seat) and not (plan.runs and seat.arrives > transfers.done):
                tokens = min(
                    seat.prefill_end - seat.scheduled,
                    self._max_tokens - plan.tokens,
                    self._pace.chunk(seat.scheduled, limit - plan.work),
                )
                plan.prefills.append((seat.scheduled, tokens))
                self._add_prefill(plan, sequence, seat, tokens)
                if seat.scheduled < seat.prefill_end:
                    return

    def _turn(self, sequence: Sequence) -> tuple[float, int]:
        if sequence.seat:
            done = sequence.seat.scheduled
        else:
            done = self._match(sequence) * self._block_size if sequence.scores is None else 0
        patience = PATIENCE * (len(sequence.tokens) - done) * self._pace.token_s
        if patience > MAX_OVERTAKE_S:
            patience = MAX_OVERTAKE_S
        return sequence.arrival + patience, sequence.order

    def _match(self, sequence: Sequence) -> int:
        sequence.matched = self._cache.match(sequence.hashes, sequence.matched)
        return sequence.matched

    def _awaits_block(self, sequence: Sequence) -> bool:
        """Whether this one's next block is being computed or copied."""
        matched = self._match(sequence)
        return matched < len(sequence.hashes) and sequence.hashes[matched] in self.claims

    def _admit(self, plan: ScheduledBatch, sequence: Sequence) -> bool:
        """Seat a sequence with blocks for all of its tokens, if there is room."""
        length, matched = len(sequence.tokens), self._match(sequence)
        shared, new = sequence.hashes[:matched], -(-length // self._block_size) - matched
        # Leave each running sequence a block to grow into, or this one would soon be preempted.
        needed = new + self._cache.unheld(shared) + len(self.running)
        if not self._free_slots or needed > self._cache.available:
            return False
        blocks = self._cache.acquire(shared)
        arrives = max((block.arrives for block in blocks), default=0)
        blocks += [self._cache.allocate() for _ in range(new)]
        self.claims.update(dict.fromkeys(sequence.hashes[matched:], sequence))

        shared_tokens, request = matched * self._block_size, sequence.request
        position = sequence.first_position(shared_tokens)
        sequence.seat = SequenceAllocation(
            self._free_slots.pop(), blocks, matched, length, position
        )
        sequence.seat.arrives = arrives
        if sequence.cached_tokens is None:
            sequence.visit = self._cache.rule.visit(blocks[:matched], sequence.hashes[matched:])
            sequence.cached_tokens = min(position, len(request.prompt) - 1)
        del self.waiting[sequence]
        insort(self.running, sequence, key=lambda s: s.order)
        sampling = request.sampling
        plan.admitted.append(
            NewRequestData(
                slot=sequence.seat.slot,
                tokens=list(sequence.tokens),
                prompt_length=len(request.prompt),
                position=position,
                shared=shared_tokens,
                choice=sequence.choice,
                sampling=sampling._replace(prompt_logprobs=None)
                if sequence.scores is None
                else sampling,
                embeds=request.embeds,
            )
        )
        return True

    def _add_prefill(
        self, plan: ScheduledBatch, sequence: Sequence, seat: SequenceAllocation, tokens: int
    ) -> None:
        start, seat.scheduled = seat.scheduled, seat.scheduled + tokens
        samples = 1 if seat.scheduled >= seat.prefill_end else 0
        seat.sampling += samples
        plan.runs.append(ScheduledSequence(sequence, seat, start, seat.scheduled, samples))
        plan.tokens += tokens
        plan.work += self._pace.work(start, tokens)
