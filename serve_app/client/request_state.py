"""One HTTP request's work, from its arrival to its last token."""

import asyncio
import time
from collections.abc import Callable

from replica.protocol.outputs import EngineUpdate
from replica.text.output_processor import OutputProcessor
from serve_app.http.errors import ApiError
from serve_app.http.limits import check_entries
from serve_app.observability.meters import Meters
from serve_app.observability.misses.classifier import MissClassifier
from serve_app.observability.misses.origins import Origin
from serve_app.observability.misses.reasons import MissReason


class RequestState:
    """Its answers are filled in by tasks that never wait for the client."""

    def __init__(self, meters: Meters, judge: MissClassifier) -> None:
        self.answers: list[OutputProcessor] = []
        self.origins: list[Origin] = []
        self.hits: dict[int, dict[str, int]] = {}  # what each replica had of each prompt, at first
        self.replicas: dict[int, str] = {}  # where each answer started, or else where it waits
        self.arrived_at = self.active_at = time.monotonic()
        self.queue_s: float | None = None
        self.first_token_s: float | None = None
        self.resumes = 0
        self.reason: str | None = None
        self.failure: BaseException | None = None
        self._meters, self._changed = meters, asyncio.Event()
        self._started: set[int] = set()
        self._token_at: dict[int, float] = {}
        self._entries = 0
        self._judge, self._verdicts = judge, dict[int, asyncio.Task[MissReason]]()

    @property
    def begun(self) -> bool:
        """Whether a refusal is past expecting: all answers are accepted, and one has started."""
        return bool(self._started) and len(self.replicas) == len(self.answers)

    @property
    def finished(self) -> bool:
        return all(answer.finished for answer in self.answers)

    def take(self, index: int, update: EngineUpdate) -> None:
        """Add a replica's update to the `index`th answer."""
        now = time.monotonic()
        if index not in self._started:
            self.replicas[index] = update.replica
        if update.started:
            self._started.add(index)
            self.active_at = now
            if self.queue_s is None:
                self.queue_s = now - self.arrived_at
                self._meters.queue.observe(self.queue_s)
        if update.outputs:
            self._add_outputs(index, update, now)
        self._changed.set()

    def fail(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        self._changed.set()

    async def changed(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if self.failure:
            raise self.failure

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.changed()

    async def verdict(self) -> MissReason:
        """Of several prompts, that of the first to miss."""
        verdicts = [await asyncio.shield(task) for _, task in sorted(self._verdicts.items())]
        index = next((n for n, verdict in enumerate(verdicts) if verdict["reason"] != "hit"), 0)
        self.reason = verdicts[index]["reason"]
        return verdicts[index] | ({"prompt": index} if len(verdicts) > 1 else {})

    def _add_outputs(self, index: int, update: EngineUpdate, now: float) -> None:
        answer, meters = self.answers[index], self._meters
        before = answer.tokens
        for output in update.outputs:
            if output.finish == "error":
                raise _failure(answer)
            answer.add(output)
        tokens = answer.tokens - before
        meters.generated.inc(tokens)
        if self.first_token_s is None:
            self.first_token_s = now - self.arrived_at
            meters.first_token.observe(self.first_token_s)
        # Tokens travel in batches, so each of a choice's gets its share of the wait.
        steps = -(-tokens // len({output.choice for output in update.outputs}))
        if index not in self._token_at:
            meters.prompt.inc(len(answer.request.prompt))
            meters.cached.inc(answer.cached_tokens)
            others = (hit for name, hit in self.hits[index].items() if name != update.replica)
            reuse = answer.cached_tokens, max(others, default=0)
            self._verdicts[index] = self._judge.begin(
                answer.request, self.origins[index], *reuse, self.arrived_at
            )
            steps -= 1
        for _ in range(steps):
            meters.inter_token.observe((now - self._token_at.get(index, now)) / steps)
        self._token_at[index] = now
        self._entries += tokens * (1 + (answer.request.sampling.logprobs or 0))
        check_entries("max_tokens", self._entries)


def _failure(answer: OutputProcessor) -> ApiError:
    if answer.request.sampling.grammar:
        reason = "The JSON schema allows no next token, or is too complex to follow any further."
        return ApiError(400, reason, code="schema_failed")
    return ApiError(500, "The model's logits for this request are not finite.")
