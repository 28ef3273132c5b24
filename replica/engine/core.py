"""The engine: it takes requests, schedules steps, and turns the steps' results into outputs."""

import math
from collections import abc, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from weakref import WeakValueDictionary

from replica.engine.allocation.factory import make_kv_cache_manager
from replica.engine.batch import ScheduledBatch, ScheduledSequence
from replica.engine.beam_search import BeamSearch
from replica.engine.reports import Reports
from replica.engine.request_checks import checked_max_length
from replica.engine.scheduler import Scheduler
from replica.engine.sequence import ExpectedHit, Sequence, SequenceStatus, Share
from replica.engine.step_cost import StepCostModel
from replica.errors import RequestError
from replica.kv_cache.connector import KVConnector, PeerCopy
from replica.kv_cache.live_sessions import LiveSessions
from replica.kv_cache.store_planner import StorePlanner, StoreRead
from replica.model_config.spec import ModelSpec
from replica.prompt_hashes import hash_prompt
from replica.protocol.block_hashes import BlockHash, root_hash
from replica.protocol.costs import is_new_prefix
from replica.protocol.outputs import EngineOutput, Logprobs
from replica.protocol.requests import GenerationRequest, SessionEnd, hash_request
from replica.protocol.stats import EngineCounters, EngineLoad, EngineStats
from replica.protocol.steps import NO_TOKEN, ModelRunnerOutput, SchedulerOutput, WorkerInfo
from replica.protocol.token_ids import token_ids

STEPS_IN_FLIGHT = 2  # the worker finds its next step waiting when it ends one


@dataclass
class _SequenceGroup:
    """A request's sequences, one for each choice."""

    sequences: list[Sequence]
    agent_turn_blocks: int  # its prompt's, if it is an agent's turn


class Engine:
    """EngineLoop drives it. Steps' results must come back in the order that they were scheduled."""

    def __init__(self, spec: ModelSpec, worker: WorkerInfo, clock: Callable[[], float]) -> None:
        settings, size = spec.settings, spec.settings.block_size
        self._spec, self._clock, self._block_size = spec, clock, size
        self.kv_cache_manager = kv = make_kv_cache_manager(spec, worker, clock)
        self.block_pool = kv.pool
        self.kv_connector = KVConnector(kv.pool, kv.pending_blocks, spec, worker.block_bytes, clock)
        self.sessions = LiveSessions(clock)
        self.store_planner = None
        if settings.kv_store:
            self.store_planner = StorePlanner(self.kv_connector, kv.pending_blocks, spec, clock)
        self.step_cost = StepCostModel(
            worker.prefill_s_per_token,
            spec.architecture.attention_crossover,
            settings.max_step_ms / 1000,
        )
        self.scheduler = Scheduler(settings, kv, self.step_cost)
        self._beam_search = BeamSearch(self.scheduler, kv, settings.enable_prefix_caching)
        self._reports = Reports(
            spec,
            worker,
            self.scheduler,
            kv,
            self.step_cost,
            self.kv_connector,
            self.sessions,
            self.store_planner,
            clock,
        )
        self._requests: dict[str, _SequenceGroup] = {}
        self._shares = WeakValueDictionary[str, Share]()
        self._in_flight: deque[ScheduledBatch] = deque()
        self._order = count()
        self._counters = EngineCounters()
        self._last_new_prefix_at, self._agent_turn_blocks = -math.inf, 0
        self._recent_step_s = 0.0  # the longest of the last few
        self.version = 0  # rises with every change of the load

    # Requests

    def add_request(self, request: GenerationRequest) -> PeerCopy | StoreRead | None:
        """Accept a request, or raise RequestError and change nothing.

        If its prefix is cheaper to copy from a peer or the store than to compute, return that copy.
        The request then waits until the caller has made it, or has given it up.
        """
        if request.id in self._requests or not request.outputs:
            raise RequestError("A request needs an id of its own and at least one choice.")
        max_length = checked_max_length(request, self._spec, self.kv_cache_manager.max_tokens)
        root, hashes = self._hash_prompt(request)
        searches = request.sampling.use_beam_search and max_length > len(request.prompt)
        sequences, now = [], self._clock()
        share = self._shares.setdefault(request.parent_id or request.id, Share())
        outputs = {0: []} if searches else request.outputs  # a search starts from one beam
        for choice, output in outputs.items():
            sequence = Sequence(
                request=request,
                share=share,
                choice=choice,
                order=next(self._order),
                arrival=now,
                tokens=token_ids(request.prompt) + token_ids(output),
                max_length=max_length,
                root=root,
                hashes=list(hashes),
                expected_hit=ExpectedHit(len(hashes)),  # the first choice computes the prompt
            )
            sequence.hash_up_to(len(sequence.tokens), self._block_size)
            if request.sampling.prompt_logprobs is not None and choice == 0 and not output:
                sequence.prompt_logprobs = []
            sequences.append(sequence)
            self.scheduler.add(sequence)

        coming = self.kv_cache_manager.add_request(request, hashes)
        copy = self._estimate_prefill(sequences[0], hashes, coming)
        self.block_pool.eviction.on_arrival(hashes)
        self.sessions.end(hashes)
        group = _SequenceGroup(sequences, request.is_agent_turn * len(hashes))
        self._requests[request.id] = group
        self._agent_turn_blocks += group.agent_turn_blocks
        if searches:
            self._beam_search.start(sequences[0])
        self.version += 1
        return copy

    def abort_request(self, request_id: str, choice: int | None = None) -> None:
        """End a request, or one of its choices. One that has already ended is left alone."""
        if request_id in self._beam_search.searches:
            self._beam_search.abort(request_id)
            self._remove_request(request_id)
        elif group := self._requests.get(request_id):
            for sequence in group.sequences:
                if choice in (None, sequence.choice) and not _is_finished(sequence):
                    self._finish(sequence)

    def end_session(self, end: SessionEnd) -> None:
        """Stop counting a session as live, and let its blocks be evicted sooner."""
        for block_hash in self.sessions.end(end.hashes):
            self.version += 1
            if block := self.block_pool.tree.get(block_hash):
                self.block_pool.eviction.on_session_end(block, end.moved)

    def has_started(self, request_id: str) -> bool:
        """True once one of its sequences has been admitted."""
        group = self._requests.get(request_id)
        return group is None or any(s.num_hit_tokens is not None for s in group.sequences)

    def _hash_prompt(self, request: GenerationRequest) -> tuple[BlockHash, list[BlockHash]]:
        """Return the root of the request's hash chain, and its prompt's block hashes."""
        spec = self._spec
        if spec.settings.enable_prefix_caching:
            root = request.namespace.root(spec.fingerprint)
            is_hashed = request.hashes and request.fingerprint == spec.fingerprint
            return root, request.hashes if is_hashed else hash_prompt(spec, request)
        # A root of its own: its choices still share the prompt, and no other request can.
        root = root_hash("", str(next(self._order)))
        return root, hash_request(request, request.prompt, root, 0, self._block_size)

    def _estimate_prefill(
        self, first: Sequence, prompt_hashes: list[BlockHash], blocks: int
    ) -> PeerCopy | StoreRead | None:
        """Count a new request's tokens past `blocks` into the load, less a copy's if that pays."""
        request, copy = first.request, None
        hashes = prompt_hashes[: self.kv_cache_manager.reusable_blocks(len(request.prompt))]
        cached, planner, read = self.block_pool.resumable(hashes), self.store_planner, None
        if first.prompt_logprobs is None:
            # The holder knows the blocks by the request's own hashes.
            if request.holder and prompt_hashes is request.hashes:
                copy = self.kv_connector.plan_copy(request.holder, hashes, blocks, self.step_cost)
            if copy:
                blocks = len(copy.hashes)
            elif planner and (read := planner.plan_read(hashes, blocks, self.step_cost)):
                blocks = max(blocks, planner.known_blocks(hashes, cached))
        first.expected_hit = ExpectedHit(blocks, cached)
        if is_new_prefix(len(first.tokens), blocks * self._block_size):
            self._last_new_prefix_at = first.arrival
        return copy or read

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        self.version += 1
        request, hit_tokens = sequence.request, sequence.num_hit_tokens
        if hit_tokens is not None and (request.is_agent_turn or self.store_planner):
            cached = sequence.hashes[: self.block_pool.match(sequence.hashes)]
            if request.is_agent_turn and len(cached) >= len(request.hashes):
                self.sessions.add(cached, len(request.hashes), request.tenant)
            if self.store_planner:
                self.store_planner.on_finish(request, cached, hit_tokens)
        if all(map(_is_finished, self._requests[sequence.request.id].sequences)):
            self._remove_request(sequence.request.id)

    def _remove_request(self, request_id: str) -> None:
        group = self._requests.pop(request_id)
        self.version += 1
        self.kv_cache_manager.remove_request(request_id)
        self._agent_turn_blocks -= group.agent_turn_blocks
        if not self._spec.settings.enable_prefix_caching:
            for sequence in group.sequences:
                self.block_pool.discard(sequence.hashes)

    # Steps

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def schedule(self) -> SchedulerOutput | None:
        """Return the next step, or None if there is nothing to do or enough are in flight."""
        transfers = self.block_pool.transfers
        if len(self._in_flight) >= STEPS_IN_FLIGHT or not (self._requests or transfers):
            return None
        longest_s = self.scheduler.policy.max_overlapped_s
        if self._in_flight and max(self.expected_step_s(), self._recent_step_s) > longest_s:
            return None
        self.version += 1
        self._expire()
        self._beam_search.preempt_paused()
        batch = self.scheduler.schedule()
        # Scheduling may have preempted a beam, whose paused siblings must then go too.
        if not (batch.sequences or transfers) and self._beam_search.preempt_paused():
            batch = self.scheduler.schedule()
        if not (batch.sequences or transfers):
            return None
        self._in_flight.append(batch)
        return self._make_step(batch)

    def _expire(self) -> None:
        pool = self.block_pool
        self.version += self.sessions.expire()
        if retained := pool.retention.num_blocks:
            pool.expire_retention()
            self.version += pool.retention.num_blocks < retained

    def _make_step(self, batch: ScheduledBatch) -> SchedulerOutput:
        tokens = [(s.allocation.slot, s.end - s.start) for s in batch.sequences]
        step = SchedulerOutput(new_requests=batch.new_requests, scheduled_tokens=tokens)
        step = self.kv_cache_manager.finish_step(step, batch)
        batch.transfers_queued = self.block_pool.transfers.num_queued
        return step

    def update_from_output(self, result: ModelRunnerOutput) -> list[EngineOutput]:
        """Take the result of the oldest step in flight."""
        batch = self._in_flight.popleft()
        self._count_step(batch, result)
        self.block_pool.transfers.num_done = batch.transfers_queued - result.unfinished_transfers
        self.kv_connector.finish_reads(result.contents)
        outputs, searches = [], self._beam_search.searches
        for index, scheduled in enumerate(batch.sequences):
            sequence, allocation = scheduled.sequence, scheduled.allocation
            if sequence.allocation is not allocation:  # aborted, finished or preempted since
                continue
            if sequence.prompt_logprobs is not None:
                new = result.prompt_logprobs.get(index, ())
                sequence.prompt_logprobs[scheduled.start : scheduled.start + len(new)] = new
            sampled, logprobs = result.tokens[index], result.logprobs.get(index, ())
            if not scheduled.max_outputs:  # a chunk from within its prompt
                self.kv_cache_manager.cache_full_blocks(sequence, allocation, scheduled.end)
            elif searches and sequence.request.id in searches:
                outputs += self._update_beam(
                    scheduled, None if sampled[0] == NO_TOKEN else logprobs[0]
                )
            else:
                outputs.append(self._append_tokens(scheduled, sampled, logprobs))
        return outputs

    def _append_tokens(
        self,
        scheduled: ScheduledSequence,
        sampled: abc.Sequence[int],
        logprobs: abc.Sequence[Logprobs],
    ) -> EngineOutput:
        sequence, allocation = scheduled.sequence, scheduled.allocation
        allocation.num_pending_outputs -= scheduled.max_outputs
        if scheduled.max_outputs > 1:  # give back the room that the draft did not fill
            allocation.num_scheduled_tokens -= scheduled.max_outputs - len(sampled)
            self._counters.accepted_draft_tokens += len(sampled) - 1
        if sequence.first_token_at is None:
            sequence.first_token_at = self._clock()
        before = len(sequence.tokens)
        finish = sequence.append(sampled)
        new = sequence.tokens[before:].tolist()
        computed = before + len(new) - 1 if new else before  # the last token has no KV yet
        if computed // self._block_size > allocation.num_cached_blocks:
            self.kv_cache_manager.cache_full_blocks(sequence, allocation, computed)
        if finish:
            self._finish(sequence)
        prompt_logprobs = sequence.prompt_logprobs or ()
        sequence.prompt_logprobs = None  # only the first output has them
        logprobs = logprobs and logprobs[: len(new)]
        cached_tokens, unusable = sequence.num_hit_tokens or 0, sequence.num_no_snapshot_tokens
        request_id, choice = sequence.request.id, sequence.choice
        # By position, since keywords would add a sixth to the engine's time for a large batch.
        return EngineOutput(
            request_id, choice, new, logprobs, prompt_logprobs, cached_tokens, finish, unusable
        )

    def _update_beam(
        self, scheduled: ScheduledSequence, top: Logprobs | None
    ) -> list[EngineOutput]:
        beam, allocation = scheduled.sequence, scheduled.allocation
        allocation.num_pending_outputs = 0
        self.kv_cache_manager.cache_full_blocks(beam, allocation, scheduled.end)
        outputs = self._beam_search.update(beam, top)
        if outputs:
            self._remove_request(beam.request.id)
        return outputs

    def _count_step(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> None:
        prefill_tokens = sum(chunk.num_tokens for chunk in batch.prefills)
        self.step_cost.observe(prefill_tokens, batch.work, result.seconds)
        self._recent_step_s = max(result.seconds, 0.8 * self._recent_step_s)
        counters = self._counters
        counters.steps += 1
        counters.forward_s += result.timings.forward_us / 1e6
        counters.logits_s += result.timings.logits_us / 1e6
        counters.sample_s += result.timings.sample_us / 1e6
        counters.work_s += min(result.seconds, batch.work * self.step_cost.prefill_s_per_token)
        self.version += 1

    # Reports

    def expected_step_s(self) -> float:
        """How long the oldest step in flight should take."""
        return (
            self._in_flight[0].work * self.step_cost.prefill_s_per_token if self._in_flight else 0.0
        )

    def load(self) -> EngineLoad:
        in_flight = [chunk for batch in self._in_flight for chunk in batch.prefill_sequences]
        return self._reports.load(
            self.version, in_flight, self._agent_turn_blocks, self._last_new_prefix_at
        )

    def counters(self) -> EngineCounters:
        return replace(
            self._counters,
            evictions=self.block_pool.evictions,
            preemptions=self.scheduler.preemptions,
            restored_blocks=self.block_pool.restored_blocks,
            copied_blocks=self.kv_connector.copied_blocks,
        )

    def stats(self) -> EngineStats:
        self._expire()  # an idle engine schedules nothing
        return self._reports.stats(self.load(), self.counters())

    def check(self) -> None:
        """Assert that no block and no sequence is lost, and that each status is true."""
        running, waiting = self.scheduler.running, self.scheduler.waiting
        every = {s for group in self._requests.values() for s in group.sequences}
        live = {s for s in every if not _is_finished(s)}.union(self._beam_search.beams())
        assert {s for s in live if s.status is SequenceStatus.RUNNING} == set(running)
        assert {s for s in live if s.status is SequenceStatus.WAITING} == set(waiting)
        assert all(s.allocation for s in running)
        assert not any(s.allocation for s in waiting)
        self.kv_cache_manager.check([s.allocation for s in live if s.allocation])


def _is_finished(sequence: Sequence) -> bool:
    return sequence.status is SequenceStatus.FINISHED
