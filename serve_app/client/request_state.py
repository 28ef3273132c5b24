"""One HTTP request's outputs so far, and the stream of events that its handler reads from them."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from replica.protocol.outputs import EngineUpdate
from replica.text.output_processor import Choice, OutputProcessor
from serve_app.client.events import ChoiceDelta, Finished, Progress, Usage
from serve_app.http.errors import ApiError
from serve_app.http.limits import check_entries
from serve_app.observability.request_observer import RequestObserver


@dataclass
class _Cursor:
    """How much of one choice has been given out in events."""

    choice: Choice
    pieces: int = 0
    tokens: int = 0
    finished: bool = False

    def advance(self) -> Choice | None:
        choice, start = self.choice, self.tokens
        if self.finished or (len(choice.token_ids) == start and not choice.finish_reason):
            return None
        new = Choice(
            pieces=choice.pieces[self.pieces :],
            token_ids=choice.token_ids[start:],
            logprobs=choice.logprobs[start:],
            text_offsets=choice.text_offsets[start:],
            finish_reason=choice.finish_reason,
            stop_string=choice.stop_string,
        )
        self.pieces, self.tokens = len(choice.pieces), len(choice.token_ids)
        self.finished = bool(choice.finish_reason)
        return new


class RequestState:
    """The Dispatcher writes to it, and never waits for the reader.

    So a slow HTTP client holds no KV blocks: it gets more tokens in each event.
    """

    def __init__(
        self,
        processors: list[OutputProcessor],
        observer: RequestObserver,
        before_finish: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """There is one processor for each prompt. The last event waits for `before_finish`."""
        self.processors, self.observer, self._before_finish = processors, observer, before_finish
        self.id = uuid.uuid4().hex
        self.first_prompts: list[int] = []  # those that are sent at once
        self.replicas: dict[int, str] = {}  # by prompt: where it started, or else where it waits
        self.last_active = observer.arrived_at  # when one of its prompts last made progress
        self.failure: BaseException | None = None
        self.started: set[int] = set()  # the prompts
        self._unfinished = set(range(len(processors)))
        self._updated: set[int] = set()  # the prompts with outputs that no event has had yet
        self._changed, self._prompt_started = asyncio.Event(), asyncio.Event()
        self._entries = 0  # tokens and their top logprobs, which the limits bound
        self._cursors = [
            [_Cursor(choice) for choice in processor.choices] for processor in processors
        ]

    def add(self, index: int, update: EngineUpdate, now: float) -> None:
        """Take a replica's update for the `index`th prompt."""
        if index not in self.started:
            self.replicas[index] = update.replica
            if update.started:
                self.started.add(index)
                self._prompt_started.set()
        if update.started:
            self.last_active = now
        processor = self.processors[index]
        before = processor.num_tokens
        self._updated.add(index)
        for output in update.outputs:
            if output.finish in ("error", "grammar_error"):
                raise _sampling_error(output.finish)
            processor.add(output)  # the Dispatcher aborts a choice that its text has ended
        new_tokens = processor.num_tokens - before
        self.observer.on_update(index, update, new_tokens, processor.cached_tokens)
        if processor.finished and index in self._unfinished:
            self._unfinished.remove(index)
            self.observer.on_finished(index, processor.choices)
        self._entries += new_tokens * (1 + (processor.request.sampling.logprobs or 0))
        check_entries("max_tokens", self._entries)
        self._changed.set()

    def fail(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        self._changed.set()

    def wake(self) -> None:
        """Make `events` give an event now, though it may be empty."""
        self._changed.set()

    @property
    def has_started(self) -> bool:
        """True once the first prompts are accepted and one has started, to send the status."""
        return bool(self.started) and all(index in self.replicas for index in self.first_prompts)

    async def wait_until_started(self) -> None:
        while not self.has_started:
            await self._next_change()

    async def wait_for_starts(self, count: int) -> None:
        """Wait until this many of the prompts have started."""
        while len(self.started) < count:
            self._prompt_started.clear()
            await self._prompt_started.wait()

    async def events(self) -> AsyncIterator[Progress | Finished]:
        """The first event comes at once, and may be empty. A failure is raised after the rest."""
        while self._unfinished:
            yield Progress(self._deltas())
            try:
                await self._next_change()
            except Exception:
                yield Progress(self._deltas())
                raise
        yield await self.result()

    async def result(self) -> Finished:
        while self._unfinished:
            await self._next_change()
        if self._before_finish:
            await self._before_finish()
        return Finished(self._deltas(), self.usage(), await self.observer.miss_reason())

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(len(processor.request.prompt) for processor in self.processors),
            cached_tokens=sum(processor.cached_tokens for processor in self.processors),
            completion_tokens=sum(processor.num_tokens for processor in self.processors),
            reasoning_tokens=sum(processor.reasoning_tokens for processor in self.processors),
        )

    def replica_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in sorted(self.replicas.items())))

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if self.failure:
            raise self.failure

    def _deltas(self) -> list[ChoiceDelta]:
        deltas = []
        for index in sorted(self._updated):
            processor, cursors = self.processors[index], self._cursors[index]
            if processor.awaits_prompt_logprobs:  # every choice's echo needs them
                continue
            self._updated.remove(index)
            of_prompt = processor.prompt_logprobs, processor.cached_tokens
            for choice, cursor in enumerate(cursors, index * len(cursors)):
                first = cursor.tokens == 0
                if new := cursor.advance():
                    deltas.append(ChoiceDelta(choice, index, first, new, *of_prompt))
        return deltas


def _sampling_error(finish: str) -> ApiError:
    if finish == "grammar_error":
        reason = "The JSON schema allows no next token, or is too complex to follow any further."
        return ApiError(400, reason, code="schema_failed")
    return ApiError(500, "The model's logits for this request are not finite.")
