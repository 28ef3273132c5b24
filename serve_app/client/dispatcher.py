"""A gateway's calls to the engines. An answer outlives the replica that began it."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field, replace
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from replica.errors import RequestError, WorkerError
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.protocol.outputs import EngineUpdate
from replica.protocol.requests import GenerationRequest
from router.adapter import view_of
from serve_app.client.peers import prime
from serve_app.client.request_state import RequestState
from serve_app.http.errors import ApiError
from serve_app.observability.meters import Meters

# Replicas that die under an answer without its gaining a token: first it is a suspect, which
# replicas try one at a time, and then it fails.
_SUSPECT_AFTER, _FAIL_AFTER = 2, 4
_POLL_S = 0.25
_SILENCE_S = 5  # from a replica that has left the fleet; one that only drains goes on speaking


@dataclass
class AttemptState:
    """One answer of a job, across its attempts."""

    job: RequestState
    index: int
    failures: int = 0
    replica: str | None = None  # that has accepted this attempt
    heard_at: float = 0.0  # or else when this attempt was sent
    prefer: str | None = None
    waiting_since: float = field(default_factory=time.monotonic)


class Dispatcher:
    def __init__(self, spec: ModelSpec, engines: DeploymentHandle[Any], meters: Meters) -> None:
        self._spec, self._engines, self._meters = spec, engines, meters
        self._generate = engines.options(method_name="generate", stream=True)
        self._attempts: dict[asyncio.Timeout, AttemptState] = {}
        self.view = view_of(engines)

    async def watch(self) -> None:
        """Log the replicas as they come and go, and end the attempts that are lost with them.

        A machine that loses its power or its network closes no connection.
        """
        await prime(self._engines)
        known, left_at = set[str](), 0.0
        while True:
            present = self.view.names()
            for name in sorted(present ^ known):
                event = "joined" if name in present else "left"
                logger.info(f"replica id={name} event={event} replicas={len(present)}")
            now = time.monotonic()
            known, left_at = present, now if known - present else left_at
            for attempt, errand in self._attempts.items():
                # Where an attempt that nobody has accepted was sent is not known.
                gone = (
                    errand.replica not in present if errand.replica else errand.heard_at < left_at
                )
                if gone and now - errand.heard_at > _SILENCE_S and not attempt.expired():
                    attempt.reschedule(0)
            await asyncio.sleep(1)

    @contextmanager
    def run(self, job: RequestState) -> Iterator[None]:
        """Work on a job's answers. Leaving cancels whatever is unfinished."""
        # Serve's router tells waiting calls apart by the id of the HTTP request that made them,
        # and strands all but one of several. Out of that request's context, each gets its own id.
        tasks = [
            asyncio.create_task(self._complete(AttemptState(job, index)), context=Context())
            for index in range(len(job.answers))
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def _complete(self, errand: AttemptState) -> None:
        try:
            while not errand.job.answers[errand.index].finished:
                try:
                    await self._watched_attempt(errand)
                except TimeoutError:
                    if errand.replica:
                        self._count_resume(errand)
                except (RayActorError, WorkerError):
                    # A suspect whose turn had not come is not to blame. The deadline bounds that.
                    if errand.replica or errand.failures < _SUSPECT_AFTER:
                        self._count_failure(errand)
                    else:
                        await asyncio.sleep(_POLL_S)
                        self._check_deadline(errand)
        except DeploymentUnavailableError:
            reason = "The replicas fail to start. `serve status` gives the reason."
            errand.job.fail(ApiError(503, reason, code="replicas_failed"))
        except Exception as error:
            errand.job.fail(error)

    async def _watched_attempt(self, errand: AttemptState) -> None:
        async with asyncio.timeout(None) as attempt:
            self._attempts[attempt] = errand
            try:
                await self._attempt(errand)
            finally:
                del self._attempts[attempt]

    def _count_failure(self, errand: AttemptState) -> None:
        errand.failures += 1
        if errand.failures >= _FAIL_AFTER:
            raise ApiError(
                500,
                f"{errand.failures} replicas in a row failed under this request.",
                code="crashes_replicas",
                headers={"x-should-retry": "false"},  # which OpenAI's clients obey
            ) from None
        self._count_resume(errand)

    def _count_resume(self, errand: AttemptState) -> None:
        errand.waiting_since = time.monotonic()
        errand.job.resumes += 1
        self._meters.resumed.inc()

    async def _attempt(self, errand: AttemptState) -> None:
        """Follow what is left of an answer on one replica, until it ends or should move."""
        job, answer = errand.job, errand.job.answers[errand.index]
        suspect = errand.failures >= _SUSPECT_AFTER
        request = replace(answer.remainder(uuid.uuid4().hex), suspect=suspect)
        if self._spec.settings.has_peers and self._spec.settings.routing_policy == "prefix":
            request = replace(request, holder=self.view.holder(request))
        if errand.index not in job.hits:  # later, its own attempts would show
            job.hits[errand.index] = self.view.hits(request)
        stream: Any = self._generate.remote(request=request, prefer=errand.prefer)
        errand.prefer, errand.replica, errand.heard_at = None, None, time.monotonic()
        computing = set[int]()
        try:
            if (update := await self._start(errand, request, stream)) is None:
                return
            computing = set(request.outputs)
            while True:
                errand.heard_at = time.monotonic()
                self.view.observe(update.replica, update.load)
                job.take(errand.index, update)
                if update.outputs:
                    errand.failures = 0
                computing -= {output.choice for output in update.outputs if output.finish}
                # An engine knows nothing of stop strings. Once half of its work is for choices
                # that they have ended, the others are better off as a new request.
                wanted = sum(not answer.choices[choice].finish_reason for choice in computing)
                if 2 * wanted <= len(computing):
                    return
                update = await anext(stream)
        finally:
            self.view.withdraw(request.id)
            if computing and errand.replica:
                self.view.cancel(errand.replica, len(computing))
            stream.cancel()

    async def _start(
        self, errand: AttemptState, request: GenerationRequest, stream: Any
    ) -> EngineUpdate | None:
        """Return the update that starts a request, or None if it should go to `errand.prefer`."""
        queued_at, since = None, time.monotonic()
        while True:
            reading = asyncio.ensure_future(anext(stream))
            try:
                while not (await asyncio.wait([reading], timeout=_POLL_S))[0]:
                    self._check_deadline(errand)
                    if queued_at:
                        waited_s = time.monotonic() - since
                        errand.prefer = self.view.idle_replica(request, queued_at, waited_s)
                    if errand.prefer:
                        return None
            finally:
                reading.cancel()
            update: EngineUpdate | RequestError = reading.result()
            if isinstance(update, RequestError):
                raise update
            if queued_at is None:
                errand.replica, errand.heard_at = update.replica, time.monotonic()
                decision = self.view.accept(request.id, update.replica, update.load)
                self._meters.routed.labels(decision).inc()
            if update.started:
                return update
            queued_at = update.replica
            errand.job.take(errand.index, update)

    def _check_deadline(self, errand: AttemptState) -> None:
        """A prompt may wait for as long as others of its job are being answered."""
        timeout_s = self._spec.settings.queue_timeout_s
        if time.monotonic() - max(errand.waiting_since, errand.job.active_at) < timeout_s:
            return
        replicas = self.view.snapshot().values()
        if not replicas:
            reason = "none is running: one may still be starting, or have no machine to run on"
        elif all(
            stats.tokenizer_fingerprint != self._spec.tokenizer_fingerprint for stats in replicas
        ):
            reason = "they serve another model during an update"
        elif errand.failures >= _SUSPECT_AFTER:
            reason = "they keep failing"
        else:
            reason = "they are busy"
        message = f"No replica started the request within {timeout_s:g} s, because {reason}."
        raise ApiError(503, message, code="queue_timeout", headers={"retry-after": "5"})
