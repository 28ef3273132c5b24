"""Runs a request's prompts on engines. If an engine is lost, the answer resumes on another."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from contextvars import Context
from dataclasses import dataclass, field, replace

from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineUpdate
from replica.protocol.requests import GenerationRequest
from serve_app.client.engine_client import EngineClient, EngineLostError
from serve_app.client.request_state import RequestState
from serve_app.http.errors import ApiError

# Both count the replicas that have died under a prompt since its last token.
_SUSPECT_AFTER = 2  # engines then run it apart from other suspects, to find which is to blame
_FAIL_AFTER = 4
_POLL_S = 0.25
_SILENCE_S = 5  # from a replica that has left the fleet; one that only drains goes on sending


@dataclass(eq=False)
class AttemptState:
    """Retry state for one prompt of a request, kept across its attempts."""

    request_state: RequestState
    index: int  # of the prompt
    failures: int = 0
    waiting_since: float = field(default_factory=time.monotonic)
    prefer: str | None = None  # an idle replica for the next attempt
    # Of the attempt under way:
    replica: str | None = None  # None until a replica has accepted it
    sent_at: float = 0.0
    heard_at: float = 0.0
    timeout: asyncio.Timeout | None = None
    queue_check: asyncio.TimerHandle | None = None

    def interrupt(self) -> None:
        """End the attempt under way, with a TimeoutError in its task."""
        if self.timeout and not self.timeout.expired():
            self.timeout.reschedule(0)


class Dispatcher:
    def __init__(self, spec: ModelSpec, client: EngineClient) -> None:
        self._spec, self._client, self._view = spec, client, client.view
        self._requests: set[RequestState] = set()
        self._attempts: set[AttemptState] = set()

    @contextmanager
    def dispatch(self, state: RequestState) -> Iterator[None]:
        """Fill `state` in the background. Leaving the block aborts whatever is unfinished."""
        # Serve's router tells waiting calls apart by the id of the HTTP request that made them,
        # and strands all but one of several. In an empty context, each call gets its own id.
        tasks = [
            asyncio.create_task(self._run_prompt(AttemptState(state, index)), context=Context())
            for index in range(len(state.processors))
        ]
        self._requests.add(state)
        try:
            yield
        finally:
            self._requests.remove(state)
            for task in tasks:
                task.cancel()

    def fail_all(self, error: ApiError) -> None:
        for state in self._requests:
            state.fail(error)

    async def _run_prompt(self, attempt: AttemptState) -> None:
        """Make attempts until the prompt's choices have finished, or the request has failed."""
        state = attempt.request_state
        try:
            while not (state.processors[attempt.index].finished or state.failure):
                try:
                    await self._attempt(attempt)
                except TimeoutError:  # interrupted: to move it, or because its replica is silent
                    if attempt.replica and not (attempt.prefer or state.failure):
                        _count_resume(attempt)
                except EngineLostError:
                    await self._handle_loss(attempt)
        except Exception as error:
            state.fail(error)

    async def _attempt(self, attempt: AttemptState) -> None:
        """Send what is left of the prompt's answer to one replica, and take in its updates."""
        request = self._next_request(attempt)
        updates = self._client.generate(request, attempt.prefer)
        attempt.prefer = attempt.replica = None
        attempt.sent_at = attempt.heard_at = time.monotonic()
        choices = attempt.request_state.processors[attempt.index].choices
        running = set[int]()  # the choices that the engine is computing
        self._attempts.add(attempt)
        self._check_queue_soon(attempt, request)
        try:
            async with aclosing(updates), asyncio.timeout(None) as attempt.timeout:
                async for update in updates:
                    if update.started and attempt.queue_check:
                        _stop_queue_check(attempt)
                        running = set(request.outputs)
                    self._take_update(attempt, request, update)
                    running -= {output.choice for output in update.outputs if output.finish}
                    # An engine sees no text, so it goes on after a stop string or a last tool call.
                    # Leaving this loop aborts the request there.
                    wanted = sum(not choices[choice].finish_reason for choice in running)
                    if update.started and not wanted:
                        return
                    if 0 < 2 * wanted <= len(running):
                        return  # half of its work is wasted, so the rest go on as a new request
        finally:
            attempt.timeout = None
            self._attempts.remove(attempt)
            _stop_queue_check(attempt)
            self._view.drop_unaccepted(request.id)
            if running and attempt.replica:
                self._view.record_abort(attempt.replica, len(running))

    def _next_request(self, attempt: AttemptState) -> GenerationRequest:
        settings = self._spec.settings
        request = attempt.request_state.processors[attempt.index].remaining_request(
            uuid.uuid4().hex
        )
        request = replace(request, suspect=attempt.failures >= _SUSPECT_AFTER)
        if settings.has_peers and settings.routing_policy == "prefix":
            request = replace(request, holder=self._view.holder(request))
        attempt.request_state.observer.on_send(attempt.index, request)
        return request

    def _take_update(
        self, attempt: AttemptState, request: GenerationRequest, update: EngineUpdate
    ) -> None:
        attempt.heard_at = time.monotonic()
        if attempt.replica is None:
            attempt.replica = update.replica
            decision = self._view.record_acceptance(request.id, update.replica, update.load)
            attempt.request_state.observer.on_routed(decision)
        self._view.observe(update.replica, update.load)
        attempt.request_state.add(attempt.index, update, attempt.heard_at)
        if update.outputs:
            attempt.failures = 0

    async def _handle_loss(self, attempt: AttemptState) -> None:
        if attempt.failures >= _SUSPECT_AFTER and not attempt.replica:
            # A suspect whose turn had not come is not to blame. The deadline bounds its retries.
            await asyncio.sleep(_POLL_S)
            if error := self._deadline_error(attempt):
                raise error
            return
        attempt.failures += 1
        if attempt.failures >= _FAIL_AFTER:
            raise ApiError(
                500,
                f"{attempt.failures} replicas in a row failed under this request.",
                code="crashes_replicas",
                headers={"x-should-retry": "false"},  # which OpenAI's clients obey
            ) from None
        _count_resume(attempt)

    def _check_queue_soon(self, attempt: AttemptState, request: GenerationRequest) -> None:
        loop = asyncio.get_running_loop()
        attempt.queue_check = loop.call_later(_POLL_S, self._check_queue, attempt, request)

    def _check_queue(self, attempt: AttemptState, request: GenerationRequest) -> None:
        """Until an attempt starts, fail it at its deadline, or move it to an idle replica."""
        if error := self._deadline_error(attempt):
            attempt.request_state.fail(error)
        elif attempt.replica:
            waited_s = time.monotonic() - attempt.sent_at
            attempt.prefer = self._view.idle_replica(request, attempt.replica, waited_s)
        if error or attempt.prefer:
            attempt.interrupt()
        else:
            self._check_queue_soon(attempt, request)

    def _deadline_error(self, attempt: AttemptState) -> ApiError | None:
        """A prompt may wait for as long as others of its request are being answered."""
        timeout_s = self._spec.settings.queue_timeout_s
        if (
            time.monotonic() - max(attempt.waiting_since, attempt.request_state.last_active)
            < timeout_s
        ):
            return None
        replicas = self._view.snapshot().values()
        if not replicas:
            reason = "none is running: one may still be starting, or have no machine to run on"
        elif all(s.tokenizer_fingerprint != self._spec.tokenizer_fingerprint for s in replicas):
            reason = "they serve another model during an update"
        elif attempt.failures >= _SUSPECT_AFTER:
            reason = "they keep failing"
        else:
            reason = "they are busy"
        message = f"No replica started the request within {timeout_s:g} s, because {reason}."
        return ApiError(503, message, code="queue_timeout", headers={"retry-after": "5"})

    async def watch_replicas(self) -> None:
        """Log the replicas as they come and go, and interrupt the attempts that are lost with them.

        A machine that loses its power or its network closes no connection, so only silence shows.
        """
        known, last_left_at = set[str](), 0.0
        while True:
            present, now = self._view.names(), time.monotonic()
            for name in sorted(present ^ known):
                event = "joined" if name in present else "left"
                logger.info(f"replica id={name} event={event} replicas={len(present)}")
            if known - present:
                last_left_at = now
            known = present
            for attempt in self._attempts:
                # Until a replica accepts an attempt, it may have gone to any that has since left.
                gone = (
                    attempt.replica not in present
                    if attempt.replica
                    else attempt.sent_at < last_left_at
                )
                if gone and now - attempt.heard_at > _SILENCE_S:
                    attempt.interrupt()
            await asyncio.sleep(1)


def _stop_queue_check(attempt: AttemptState) -> None:
    if attempt.queue_check:
        attempt.queue_check.cancel()
        attempt.queue_check = None


def _count_resume(attempt: AttemptState) -> None:
    attempt.waiting_since = time.monotonic()
    attempt.request_state.observer.on_resume()
