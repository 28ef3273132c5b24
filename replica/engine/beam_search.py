"""Beam search, by the rules of transformers' `generate` without early stopping.

A beam is a sequence that may gain one token. When its logprobs arrive, it is paused. Once all of a
request's beams are, the best continuations become the next beams, and take their parents' blocks.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.scheduler import Scheduler
from replica.engine.sequence import ExpectedHit, Sequence, SequenceStatus
from replica.protocol.outputs import EngineOutput, FinishReason, Logprobs
from replica.protocol.requests import GenerationRequest
from replica.protocol.token_ids import token_ids


class _Path(NamedTuple):
    score: float = 0.0  # the sum of its tokens' logprobs
    logprobs: tuple[Logprobs, ...] = ()  # for each token, if the request wants them


class _Candidate(NamedTuple):
    parent: Sequence
    token: int
    logprob: float
    score: float


class _Hypothesis(NamedTuple):
    """A finished beam."""

    score: float  # with the length penalty
    tokens: list[int]
    logprobs: tuple[Logprobs, ...]
    finish: FinishReason


@dataclass
class _Search:
    request: GenerationRequest
    first: Sequence
    max_length: int
    beams: dict[Sequence, _Path]
    next_logprobs: dict[Sequence, Logprobs] = field(default_factory=dict)  # of the paused beams
    finished: list[_Hypothesis] = field(default_factory=list)  # the best first


class BeamSearch:
    def __init__(self, scheduler: Scheduler, kv: KVCacheManager, prefix_caching: bool) -> None:
        self._scheduler, self._kv, self._prefix_caching = scheduler, kv, prefix_caching
        self.searches: dict[str, _Search] = {}  # by request id

    def start(self, first: Sequence) -> None:
        """Turn a request's only sequence into its first beam."""
        request, sampling = first.request, first.request.sampling
        self.searches[request.id] = _Search(request, first, first.max_length, {first: _Path()})
        # Enough alternatives that the stop tokens among them still leave a beam for each choice.
        wanted = max(len(request.outputs) + len(sampling.stop_token_ids), sampling.logprobs or 0)
        first.request = replace(request, sampling=sampling._replace(temperature=0, logprobs=wanted))
        first.max_length = len(first.tokens) + 1

    def beams(self) -> list[Sequence]:
        return [beam for search in self.searches.values() for beam in search.beams]

    def update(self, beam: Sequence, logprobs: Logprobs | None) -> list[EngineOutput]:
        """Take a beam's next logprobs, or None if they are not finite.

        Return the request's outputs if that ends its search.
        """
        search = self.searches[beam.request.id]
        if logprobs is None:
            search.finished = [_Hypothesis(0.0, [], (), "error")]
        else:
            search.next_logprobs[beam] = logprobs
            self._scheduler.pause(beam)
            if len(search.next_logprobs) < len(search.beams) or self._advance(search):
                return []
        request = search.request
        self.abort(request.id)
        # Only an error, or a vocabulary smaller than `n`, leaves too few.
        padded = search.finished + search.finished[-1:] * len(request.outputs)
        return [
            EngineOutput(
                request_id=request.id,
                choice=choice,
                tokens=best.tokens,
                logprobs=best.logprobs,
                prompt_logprobs=search.first.prompt_logprobs or (),
                cached_tokens=search.first.num_hit_tokens or 0,
                finish=best.finish,
                no_snapshot_tokens=search.first.num_no_snapshot_tokens,
            )
            for choice, best in zip(request.outputs, padded, strict=False)
        ]

    def abort(self, request_id: str) -> None:
        for beam in self.searches.pop(request_id).beams:
            self._drop(beam)

    def preempt_paused(self) -> bool:
        """Free the paused beams whose siblings wait for room, or neither would ever move.

        Return True if there were any.
        """
        before = self._scheduler.preemptions
        for search in self.searches.values():
            if any(beam.status is SequenceStatus.WAITING for beam in search.beams):
                for beam in search.next_logprobs:
                    self._scheduler.preemptions += beam.allocation is not None
                    self._kv.free(beam)
        return self._scheduler.preemptions > before

    def _advance(self, search: _Search) -> bool:
        """Choose the next beams. Return False if none could beat the finished ones."""
        request, width = search.request, len(search.request.outputs)
        length = len(next(iter(search.beams)).tokens) + 1
        penalty = (length - len(request.prompt)) ** request.sampling.length_penalty
        chosen: list[_Candidate] = []
        for rank, candidate in enumerate(_candidates(search)):
            stops = candidate.token in request.sampling.stop_token_ids
            if not stops and length < search.max_length:
                chosen.append(candidate)
            elif rank < width:
                hypothesis = _Hypothesis(
                    score=candidate.score / penalty,
                    tokens=[*candidate.parent.tokens[len(request.prompt) :], candidate.token],
                    logprobs=_extended_path(search, candidate).logprobs,
                    finish="stop" if stops else "length",
                )
                search.finished.append(hypothesis)
            if len(chosen) == width or (length == search.max_length and rank >= width):
                break
        search.finished = sorted(search.finished, key=lambda finished: -finished.score)[:width]
        full = len(search.finished) == width
        if not chosen or (full and chosen[0].score / penalty <= search.finished[-1].score):
            return False
        self._fork(search, chosen)
        return True

    def _fork(self, search: _Search, chosen: list[_Candidate]) -> None:
        children: dict[Sequence, list[Sequence]] = {beam: [] for beam in search.beams}
        beams = {}
        for candidate in chosen:
            child = self._child(candidate.parent, candidate.token)
            beams[child] = _extended_path(search, candidate)
            children[candidate.parent].append(child)
        search.beams, search.next_logprobs = beams, {}
        for parent in children:
            if not children[parent]:  # first, so that its blocks are free for the others
                self._drop(parent)
        for parent, own in children.items():
            self._kv.fork(parent, own, reserve=len(self._scheduler.running) * self._kv.growth)
            self._scheduler.finish(parent)
            for child in own:
                self._scheduler.add(child)

    def _child(self, parent: Sequence, token: int) -> Sequence:
        child = replace(
            parent,
            tokens=parent.tokens + token_ids([token]),
            hashes=list(parent.hashes),
            max_length=len(parent.tokens) + 2,
            allocation=None,
            prompt_logprobs=None,
            expected_hit=ExpectedHit(),
        )
        child.hash_up_to(len(child.tokens), self._kv.block_size)
        return child

    def _drop(self, beam: Sequence) -> None:
        self._scheduler.finish(beam)
        if not self._prefix_caching:
            self._kv.pool.discard(beam.hashes)


def _candidates(search: _Search) -> list[_Candidate]:
    """Each beam with each of its likeliest tokens, the best first."""
    candidates = []
    for beam, path in search.beams.items():
        top = search.next_logprobs[beam]
        for token, logprob in zip(top.top_tokens, top.top_logprobs, strict=True):
            candidates.append(_Candidate(beam, token, logprob, path.score + logprob))
    return sorted(candidates, key=lambda candidate: -candidate.score)


def _extended_path(search: _Search, candidate: _Candidate) -> _Path:
    logprobs = search.beams[candidate.parent].logprobs
    if (count := search.request.sampling.logprobs) is not None:
        top = search.next_logprobs[candidate.parent]
        logprobs += (Logprobs(candidate.logprob, top.top_tokens[:count], top.top_logprobs[:count]),)
    return _Path(candidate.score, logprobs)
