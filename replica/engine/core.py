"""The engine: requests in, steps out, results in, outputs out."""

import math
import os
from collections import abc, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from replica.engine.backlog import measure
from replica.engine.beam_search import BeamSearch
from replica.engine.scheduler import ScheduledBatch, ScheduledSequence, Scheduler
from replica.engine.sequence import Sequence
from replica.engine.step_cost import StepCostModel
from replica.errors import RequestError
from replica.kv_cache.block_pool import BlockPool
from replica.kv_cache.connector import KVConnector, PeerCopy
from replica.kv_cache.eviction import LeastRecentlyUsed, LikelyReuse
from replica.model_config.spec import ModelSpec
from replica.protocol import (
    EngineCounters,
    EngineLoad,
    EngineOutput,
    EngineStats,
    FinishReason,
    GenerationRequest,
    Logprobs,
    check_request,
    hash_request,
    is_new_prefix,
    root_hash,
    summary_keys,
)
from replica.steps import NO_TOKEN, ModelRunnerOutput, SchedulerOutput, WorkerInfo

STEPS_IN_FLIGHT = 2  # the worker finds its next step waiting when it ends one
_FLEET_SUMMARY_BYTES = 1 << 20  # Serve sends every replica's stats whenever one changes


@dataclass
class _Accepted:
    sequences: list[Sequence]
    unfinished: dict[int, Sequence]  # by choice
    promised: list[int]  # summary keys of its prompt


class Engine:
    """Call `schedule` until it gives None, send the steps, and `commit` their results in order."""

    def __init__(self, spec: ModelSpec, worker: WorkerInfo, clock: Callable[[], float]) -> None:
        self._hardware = worker.hardware
        self._spec, self._clock = spec, clock
        self._block_size = spec.settings.block_size
        self._pace = StepCostModel(
            worker.token_s, spec.architecture.attention_crossover, spec.settings.max_step_ms / 1000
        )
        rule = LeastRecentlyUsed()
        if spec.settings.eviction_policy == "reuse":
            rule = LikelyReuse(worker.blocks + worker.host_blocks, self._block_size)
        self.cache = BlockPool(worker.blocks, rule, worker.host_blocks, self._block_size)
        self.scheduler = Scheduler(spec.settings, self.cache, self._pace)
        self.exchange = KVConnector(
            self.cache, self.scheduler.claims, spec, worker.block_bytes, clock
        )
        self.beams = BeamSearch(
            self.scheduler, self.cache, self._block_size, spec.settings.enable_prefix_caching
        )
        self._requests: dict[str, _Accepted] = {}
        self._in_flight: deque[ScheduledBatch] = deque()
        self._order = count()
        self._version = self._speculated = 0
        self._placed_at = -math.inf
        self._sums = [0.0] * 5  # the leading fields of Totals

    @property
    def version(self) -> int:
        """Rises with every change of the load."""
        return self._version

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def has_started(self, request_id: str) -> bool:
        accepted = self._requests.get(request_id)
        return accepted is None or any(s.cached_tokens is not None for s in accepted.sequences)

    def expected_step_s(self) -> float:
        """For the oldest step in flight."""
        return self._in_flight[0].work * self._pace.token_s if self._in_flight else 0.0

    def add(self, request: GenerationRequest) -> PeerCopy | None:
        """Accept a request, or raise RequestError and change nothing.

        If a copy from its holder pays, the request waits until the caller ends the copy returned.
        """
        max_length = self._check(request)
        size, now = self._block_size, self._clock()
        if self._spec.settings.enable_prefix_caching:
            root = root_hash(self._spec.fingerprint, request.cache_salt)
            hashes = request.hashes if request.fingerprint == self._spec.fingerprint else []
        else:  # A root of its own: its choices still share the prompt, and nobody else can.
            root, hashes = root_hash("", str(next(self._order))), []
        hashes = hashes or hash_request(request, request.prompt, root, 0, size)

        sequences = []
        searches = request.length_penalty is not None and max_length > len(request.prompt)
        for choice, output in {0: []}.items() if searches else request.outputs.items():
            tokens, order = request.prompt + output, next(self._order)
            sequence = Sequence(request, choice, order, now, tokens, max_length, root, list(hashes))
            sequence.hash_up_to(len(tokens), size)
            if request.sampling.prompt_logprobs is not None and choice == 0 and not output:
                sequence.scores = []
            sequences.append(sequence)
            self.scheduler.waiting[sequence] = None

        keys = summary_keys(hashes)
        expected = max((d for key, d in keys.items() if key in self.cache.summary), default=0)
        expected, copy = max(expected, self.cache.match(hashes)), None
        if request.holder and hashes is request.hashes and sequences[0].scores is None:
            copy = self.exchange.consider(request.holder, hashes, expected, self._pace)
            expected = len(copy.hashes) if copy else expected
        first = sequences[0]
        first.owed = len(first.tokens) - first.first_position(expected * size)
        first.owed_work = self._pace.work(len(first.tokens) - first.owed, first.owed)
        if is_new_prefix(len(first.tokens), expected * size):
            self._placed_at = now
        self.cache.summary.add(keys)
        unfinished = {} if searches else {s.choice: s for s in sequences}
        self._requests[request.id] = _Accepted(sequences, unfinished, [*keys])
        if searches:
            self.beams.begin(first)
        self._version += 1
        return copy

    def cancel(self, request_id: str, choice: int | None = None) -> None:
        """End a request, or one of its choices. One that has already ended is left alone."""
        if request_id in self.beams.searches:
            self.beams.end(request_id)
            self._close(request_id)
        elif accepted := self._requests.get(request_id):
            for sequence in list(accepted.unfinished.values()):
                if choice in (None, sequence.choice):
                    self._end(sequence)

    def schedule(self) -> SchedulerOutput | None:
        if len(self._in_flight) >= STEPS_IN_FLIGHT or not (self._requests or self.cache.transfers):
            return None
        self._version += 1
        self.beams.make_room()
        planned = self.scheduler.schedule()
        if planned is None and self.beams.make_room():  # planning has preempted a beam
            planned = self.scheduler.schedule()
        if planned is None:
            return None
        self._in_flight.append(planned[0])
        return planned[1]

    def commit(self, result: ModelRunnerOutput) -> list[EngineOutput]:
        plan = self._in_flight.popleft()
        self._pace.observe(sum(tokens for _, tokens in plan.prefills), plan.work, result.seconds)
        work_s = min(result.seconds, plan.work * self._pace.token_s)
        added = 1, *(phase / 1e6 for phase in result.phases), work_s
        self._sums = [total + more for total, more in zip(self._sums, added, strict=True)]
        self._version += 1
        self.cache.transfers.done = plan.transfers - result.unfinished_transfers
        self.exchange.deliver(result.contents)
        outputs, searches = [], self.beams.searches
        for index, run in enumerate(plan.runs):
            sequence = run.sequence
            if sequence.seat is not run.seat:  # cancelled, finished or preempted since
                continue
            if sequence.scores is not None:
                scores = result.prompt_logprobs.get(index, ())
                sequence.scores[run.start : run.start + len(scores)] = scores
            if not run.samples:
                self.scheduler.publish(sequence, run.seat, run.end)
            elif searches and sequence.request.id in searches:
                outputs += self._report_beam(run, result, index)
            else:
                outputs.append(self._advance(run, result.tokens[index], result.logprobs.get(index)))
        return outputs

    def load(self) -> EngineLoad:
        in_flight = [prefill for plan in self._in_flight for prefill in plan.prefills]
        queue = measure(self.scheduler, in_flight, self._pace, self._clock())
        cache = self.cache
        return EngineLoad(
            version=self._version,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            prefill_tokens=queue.tokens,
            total_blocks=cache.total,
            used_blocks=cache.total - cache.available,
            cached_blocks=cache.cached,
            token_s=self._pace.token_s,
            placed_at=self._placed_at,
            host_blocks=cache.host_total,
            host_cached_blocks=cache.on_host,
            prefill_work=queue.work,
            waiting_blocks=queue.unseated_tokens // self._block_size,
            copy_s=self.exchange.token_s,
            ahead=queue.ahead,
        )

    def stats(self) -> EngineStats:
        spec, summaries = self._spec, [b"", b""]
        if spec.settings.enable_prefix_caching:
            room = _FLEET_SUMMARY_BYTES // spec.settings.effective_max_replicas
            device = self.cache.summary.encode(room - min(room // 2, self.cache.host_summary.size))
            summaries = [device, self.cache.host_summary.encode(room - len(device))]
        identity = os.getpid(), spec.tokenizer_fingerprint, self._hardware, self._block_size
        model = spec.fingerprint, spec.architecture.attention_crossover
        return EngineStats(
            *identity, self.load(), self.totals(), summaries[0], summaries[1], *model
        )

    def totals(self) -> EngineCounters:
        steps, forward_s, logits_s, sample_s, work_s = self._sums
        events = self.cache.evictions, self.scheduler.preemptions, self._speculated
        moved = self.cache.restored, self.exchange.copied
        return EngineCounters(int(steps), forward_s, logits_s, sample_s, work_s, *events, *moved)

    def check(self) -> None:
        """Assert that no block and no sequence is lost."""
        running, waiting = self.scheduler.running, self.scheduler.waiting
        self.cache.check(
            sequence.seat.blocks for sequence in (*running, *self.beams.parked()) if sequence.seat
        )
        assert all(s.seat for s in running)
        assert not any(s.seat for s in waiting)
        unfinished = {
            s for accepted in self._requests.values() for s in accepted.unfinished.values()
        }
        assert unfinished.union(self.beams.active()) == {*running, *waiting}

    def _check(self, request: GenerationRequest) -> int:
        """Return the length at which the request's sequences end."""
        spec = self._spec
        if request.tokenizer_fingerprint != spec.tokenizer_fingerprint:
            raise RequestError("The request was prepared for another model.", "model")
        if request.id in self._requests or not request.outputs:
            raise RequestError("A request needs an id of its own and at least one choice.")
        room, limit = min(
            (spec.max_length, "The model's maximum context length"),
            (self.cache.total * self._block_size, "The size of the KV cache (kv_cache_tokens)"),
        )
        if len(request.embeds) not in (
            0,
            4 * len(request.prompt) * spec.architecture.embedding_size,
        ):
            raise RequestError("The embeddings are for another model.", "prompt_embeds")
        check_request(request, spec.architecture.vocab_size, room, limit)
        wanted = request.sampling.max_tokens
        max_length = room if wanted is None else len(request.prompt) + wanted
        if len(request.prompt) + max(map(len, request.outputs.values())) > max_length:
            raise RequestError(f"{limit} is {room} tokens, which the answer has outgrown.")
        return max_length

    def _advance(
        self,
        run: ScheduledSequence,
        sampled: abc.Sequence[int],
        logprobs: abc.Sequence[Logprobs] | None,
    ) -> EngineOutput:
        sequence, seat = run.sequence, run.seat
        request, tokens, before = sequence.request, sequence.tokens, len(sequence.tokens)
        seat.sampling -= run.samples
        if run.samples > 1:
            seat.scheduled -= run.samples - len(sampled)
            self._speculated += len(sampled) - 1
        if sequence.first_token_at is None:
            sequence.first_token_at = self._clock()
        finish: FinishReason | None = "length" if before == sequence.max_length else None
        for token in () if finish else sampled:
            if token == NO_TOKEN:
                finish = "error"
                break
            tokens.append(token)
            if token in request.sampling.stop_token_ids:
                finish = "stop"
                break
            if len(tokens) == sequence.max_length:
                finish = "length"
                break
        new = tokens[before:]
        computed = len(tokens) - 1 if new else before
        if computed // self._block_size > seat.published:
            self.scheduler.publish(sequence, seat, computed)
        if finish:
            self._end(sequence)
        scores, sequence.scores = sequence.scores or (), None
        logprobs, cached = logprobs[: len(new)] if logprobs else (), sequence.cached_tokens or 0
        return EngineOutput(request.id, sequence.choice, new, logprobs, scores, cached, finish)

    def _report_beam(
        self, run: ScheduledSequence, result: ModelRunnerOutput, index: int
    ) -> list[EngineOutput]:
        run.seat.sampling = 0
        self.scheduler.publish(run.sequence, run.seat, run.end)
        finite = result.tokens[index][0] != NO_TOKEN
        outputs = self.beams.report(run.sequence, result.logprobs[index][0] if finite else None)
        if outputs:
            self._close(run.sequence.request.id)
        return outputs

    def _end(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._version += 1
        accepted = self._requests[sequence.request.id]
        del accepted.unfinished[sequence.choice]
        if not accepted.unfinished:
            self._close(sequence.request.id)

    def _close(self, request_id: str) -> None:
        accepted = self._requests.pop(request_id)
        self._version += 1
        self.cache.summary.remove(accepted.promised)
        if not self._spec.settings.enable_prefix_caching:
            for ended in accepted.sequences:
                self.cache.forget(ended.hashes)
