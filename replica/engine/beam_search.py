"""Beam search, by the rules of transformers' `generate` without early stopping.

A beam is a sequence that may gain one token. Once all of a request's beams have their logprobs, the
best continuations become the next beams, and take over or share their parents' blocks.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from replica.engine.scheduler import Scheduler
from replica.engine.sequence import Sequence
from replica.kv_cache.block_pool import BlockPool
from replica.protocol import EngineOutput, FinishReason, GenerationRequest, Logprobs


class _Path(NamedTuple):
    score: float = 0.0
    logprobs: tuple[Logprobs, ...] = ()  # of its tokens, if they are wanted


class _Ended(NamedTuple):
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
    reported: dict[Sequence, Logprobs] = field(default_factory=dict)
    ended: list[_Ended] = field(default_factory=list)  # the best first


class BeamSearch:
    def __init__(
        self, scheduler: Scheduler, cache: BlockPool, block_size: int, caching: bool
    ) -> None:
        self._scheduler, self._cache = scheduler, cache
        self._block_size, self._caching = block_size, caching
        self.searches: dict[str, _Search] = {}

    def begin(self, first: Sequence) -> None:
        """Turn a request's first sequence into its first beam."""
        request, sampling = first.request, first.request.sampling
        self.searches[request.id] = _Search(request, first, first.max_length, {first: _Path()})
        # Enough alternatives that the stop tokens among them still leave a beam for each choice.
        wanted = max(len(request.outputs) + len(sampling.stop_token_ids), sampling.logprobs or 0)
        first.request = replace(request, sampling=sampling._replace(temperature=0, logprobs=wanted))
        first.max_length = len(first.tokens) + 1

    def active(self) -> list[Sequence]:
        return [b for s in self.searches.values() for b in s.beams if b not in s.reported]

    def parked(self) -> list[Sequence]:
        return [beam for search in self.searches.values() for beam in search.reported]

    def report(self, beam: Sequence, logprobs: Logprobs | None) -> list[EngineOutput]:
        """Take a beam's logprobs, or None if they are not finite. Return any answers."""
        search = self.searches[beam.request.id]
        if logprobs is None:
            search.ended = [_Ended(0.0, [], (), "error")]
        else:
            search.reported[beam] = logprobs
            self._scheduler.running.remove(beam)  # it keeps its seat
            if len(search.reported) < len(search.beams) or self._advance(search):
                return []
        self.end(search.request.id)
        first, request = search.first, search.request
        # Only a vocabulary smaller than `n` could leave too few.
        ended = [*search.ended, *search.ended[-1:] * len(request.outputs)]
        return [
            EngineOutput(
                request.id,
                choice,
                *best[1:3],
                first.scores or (),
                first.cached_tokens or 0,
                best.finish,
            )
            for choice, best in zip(request.outputs, ended, strict=False)
        ]

    def end(self, request_id: str) -> None:
        search = self.searches.pop(request_id)
        for beam in search.beams:
            if beam not in search.reported:
                self._scheduler.remove(beam)
            self._drop(beam)

    def make_room(self) -> bool:
        """Beams that wait for a sibling with no seat give up theirs, or neither would move."""
        before = self._scheduler.preemptions
        for search in self.searches.values():
            if any(beam in self._scheduler.waiting for beam in search.beams):
                for beam in search.reported:
                    self._scheduler.preemptions += beam.seat is not None
                    self._scheduler.unseat(beam)
        return self._scheduler.preemptions > before

    def _advance(self, search: _Search) -> bool:
        """Choose the next beams. Return False if none could end better than those that have."""
        request, width = search.request, len(search.request.outputs)
        sampling, length = request.sampling, len(next(iter(search.beams)).tokens) + 1
        penalty = (length - len(request.prompt)) ** (request.length_penalty or 0.0)
        candidates = [
            (search.beams[beam].score + logprob, beam, token, logprob)
            for beam in search.beams
            for token, logprob in zip(*search.reported[beam][1:], strict=True)
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        chosen = list[tuple[Sequence, int, _Path]]()
        for rank, (score, beam, token, logprob) in enumerate(candidates):
            logprobs = search.beams[beam].logprobs
            if (count := sampling.logprobs) is not None:
                _, top_tokens, top_logprobs = search.reported[beam]
                logprobs += (Logprobs(logprob, top_tokens[:count], top_logprobs[:count]),)
            stops = token in sampling.stop_token_ids
            if not stops and length < search.max_length:
                chosen.append((beam, token, _Path(score, logprobs)))
            elif rank < width:
                tokens = [*beam.tokens[len(request.prompt) :], token]
                search.ended.append(
                    _Ended(score / penalty, tokens, logprobs, "stop" if stops else "length")
                )
            if len(chosen) == width or (length == search.max_length and rank >= width):
                break
        search.ended = sorted(search.ended, key=lambda ended: -ended.score)[:width]
        full = len(search.ended) == width
        if not chosen or (full and chosen[0][2].score / penalty <= search.ended[-1].score):
            return False
        self._fork(search, chosen)
        return True

    def _fork(self, search: _Search, chosen: list[tuple[Sequence, int, _Path]]) -> None:
        children: dict[Sequence, list[Sequence]] = {beam: [] for beam in search.beams}
        search.beams, search.reported = {}, {}
        for parent, token, path in chosen:
            tokens, hashes = [*parent.tokens, token], list(parent.hashes)
            child = replace(parent, tokens=tokens, hashes=hashes, max_length=len(tokens) + 1)
            child.seat, child.scores, child.owed, child.owed_work = None, None, 0, 0.0
            child.hash_up_to(len(tokens), self._block_size)
            search.beams[child] = path
            children[parent].append(child)
        for parent, own in sorted(children.items(), key=lambda pair: bool(pair[1])):
            if own:
                self._scheduler.fork(parent, own)
            else:  # first, so that its seat is free for the others
                self._drop(parent)

    def _drop(self, beam: Sequence) -> None:
        self._scheduler.unseat(beam)
        if not self._caching:
            self._cache.forget(beam.hashes)
