"""Runs a request's prompts on engines. If an engine is lost, the answer resumes on another."""

import asyncio
import gc
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from contextvars import Context
from dataclasses import replace

from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineUpdate
from replica.protocol.requests import GenerationRequest, Lease
from router.admission import HOLD_POLL_S
from serve_app.client.attempt_state import AttemptState
from serve_app.client.engine_client import EngineClient, EngineLostError
from serve_app.client.replica_monitor import ReplicaMonitor
from serve_app.client.request_state import RequestState
from serve_app.http.errors import ApiError

# Both count the replicas that have died under a prompt since its last token.
_SUSPECT_AFTER = 2  # engines then run it apart from other suspects, to find which is to blame
_FAIL_AFTER = 4
_POLL_S = 0.25
# The choices that requests of many prompts may have waiting at the engines, in all. The rest wait
# here, so they neither fill Serve's queues nor outlive their client.
_WAITING_CHOICES = 64
# Above the objects that a chunk makes and frees. Otherwise a round of chunks would trigger many
# collections, and every few rounds a full one, which holds up all streams.
_GC_OBJECTS_PER_REQUEST = 40


class Dispatcher:
    def __init__(self, spec: ModelSpec, client: EngineClient, monitor: ReplicaMonitor) -> None:
        self._spec, self._client, self._view, self._monitor = spec, client, client.view, monitor
        self._requests: set[RequestState] = set()
        self._batches = Counter[str]()  # those with more than one prompt, by tenant
        self._failure: ApiError | None = None
        self._gc_threshold = gc.get_threshold()[0]

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @contextmanager
    def dispatch(self, state: RequestState) -> Iterator[None]:
        """Fill `state` in the background. Leaving the block aborts whatever is unfinished."""
        if self._failure:
            raise self._failure
        self._requests.add(state)
        gc.set_threshold(self._gc_threshold + _GC_OBJECTS_PER_REQUEST * len(self._requests))
        batch = Counter([_tenant(state)] if len(state.processors) > 1 else [])
        self._batches += batch
        # If an engine would refuse any prompt, it would the longest. The status must wait for that.
        order = list(range(len(state.processors)))
        order.insert(
            0, order.pop(max(order, key=lambda i: len(state.processors[i].request.prompt)))
        )
        state.first_prompts = order[: self._window(state)]
        running = asyncio.create_task(self._run_prompts(state, order))
        try:
            yield
        finally:
            self._requests.remove(state)
            self._batches -= batch
            running.cancel()

    def fail_all(self, error: ApiError) -> None:
        """Fail the requests under way, and all that come later."""
        self._failure = error
        for state in self._requests:
            state.fail(error)

    def _window(self, state: RequestState) -> int:
        """How many of a request's prompts may have been sent and not have started."""
        choices = len(state.processors[0].choices)
        parts = len(self._batches) * self._batches[_tenant(state)]  # each tenant's, split again
        return max(1, _WAITING_CHOICES // choices // max(1, parts))

    async def _run_prompts(self, state: RequestState, order: list[int]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for sent, index in enumerate(order):
                await state.wait_for_starts(sent + 1 - self._window(state))
                # Serve's router tells waiting calls apart by the id of the HTTP request that made
                # them, and strands all but one. In an empty context, each call gets its own id.
                tasks.create_task(self._run_prompt(AttemptState(state, index)), context=Context())

    async def _run_prompt(self, attempt: AttemptState) -> None:
        """Make attempts until the prompt's choices have finished, or the request has failed."""
        state = attempt.request_state
        try:
            await self._hold(attempt)
            while not (state.processors[attempt.index].finished or state.failure):
                try:
                    with self._monitor.lease(attempt) as lease:
                        await self._attempt(attempt, lease)
                except TimeoutError:  # interrupted: to move it, or because its replica is silent
                    if attempt.replica and not (attempt.prefer or state.failure):
                        _count_resume(attempt)
                except EngineLostError:
                    await self._handle_loss(attempt)
        except Exception as error:
            state.fail(error)

    async def _hold(self, attempt: AttemptState) -> None:
        """Wait while the prompt would evict agents' sessions, as router/admission.py decides."""
        state, timeout_s = attempt.request_state, self._spec.settings.effective_admission_timeout_s
        request, waited_s = (
            replace(state.processors[attempt.index].request, id=attempt.next_id),
            0.0,
        )
        with self._monitor.holding(request):
            while (
                waited_s < timeout_s
                and not state.failure
                and self._view.must_hold(request, waited_s)
            ):
                await asyncio.sleep(pause_s := min(HOLD_POLL_S, timeout_s - waited_s))
                state.observer.on_held(pause_s)
                waited_s = time.monotonic() - attempt.waiting_since

    async def _attempt(self, attempt: AttemptState, lease: Lease) -> None:
        """Send what is left of the prompt's answer to one replica, and take in its updates."""
        request = self._next_request(attempt, lease)
        updates = self._client.generate(request, self._monitor.load, attempt.prefer)
        attempt.prefer = attempt.replica = None
        attempt.sent_at = time.monotonic()
        choices = attempt.request_state.processors[attempt.index].choices
        running = set[int]()  # the choices that the engine is computing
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
            _stop_queue_check(attempt)
            self._view.drop_unaccepted(request.id)
            if running and attempt.replica:
                self._view.record_abort(attempt.replica, len(running))
            if request.is_agent_turn and attempt.replica:
                calls_tool = any(choice.finish_reason == "tool_calls" for choice in choices)
                self._monitor.tell(self._view.session_ends(request, attempt.replica, calls_tool))

    def _next_request(self, attempt: AttemptState, lease: Lease) -> GenerationRequest:
        settings, state = self._spec.settings, attempt.request_state
        request = state.processors[attempt.index].remaining_request(attempt.next_id)
        attempt.next_id = uuid.uuid4().hex
        suspect = attempt.failures >= _SUSPECT_AFTER
        request = replace(request, suspect=suspect, parent_id=state.id, lease=lease)
        if settings.has_peers and settings.routing_policy == "prefix":
            request = replace(request, holder=self._view.holder(request))
        state.observer.on_send(attempt.index, request)
        return request

    def _take_update(
        self, attempt: AttemptState, request: GenerationRequest, update: EngineUpdate
    ) -> None:
        self._monitor.heard_from(update.replica)
        if attempt.replica is None:
            attempt.replica = update.replica
            decision = self._view.record_acceptance(request.id, update.replica, update.load)
            attempt.request_state.observer.on_routed(decision)
        self._view.observe(update.replica, update.load)
        attempt.request_state.add(attempt.index, update, time.monotonic())
        if update.outputs:
            attempt.failures = 0
            self._monitor.chunk_timer.count(request.id)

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


def _tenant(state: RequestState) -> str:
    return state.processors[0].request.tenant.name


def _stop_queue_check(attempt: AttemptState) -> None:
    if attempt.queue_check:
        attempt.queue_check.cancel()
        attempt.queue_check = None


def _count_resume(attempt: AttemptState) -> None:
    attempt.waiting_since = time.monotonic()
    attempt.request_state.observer.on_resume()
