"""A gateway's calls to the engines. An answer outlives the replica that began it."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from replica.errors import RequestError, WorkerError
from replica.protocol import Update
from replica.text.answer import Answer
from router.view import gateway_view
from serve_app.errors import ApiError

_ATTEMPTS = 3  # replicas that may die under a request without its gaining a token
_PRIME_S = 2.0


class Job:
    """The answers to one HTTP request, filled in by tasks that never wait for the client."""

    def __init__(self, answers: list[Answer]) -> None:
        self.answers = answers
        self.replicas: dict[int, str] = {}  # the first to accept each answer
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None

    @property
    def finished(self) -> bool:
        return all(answer.finished for answer in self.answers)

    def notify(self, failure: BaseException | None = None) -> None:
        self._failure = self._failure or failure
        self._changed.set()

    async def changed(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if self._failure:
            raise self._failure

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.changed()


class Fleet:
    def __init__(self, engines: DeploymentHandle[Any], queue_timeout_s: float) -> None:
        self._engines, self._timeout_s = engines, queue_timeout_s
        self._generate = engines.options(method_name="generate", stream=True)
        self.view = gateway_view()

    async def prime(self) -> None:
        """Have Serve create the router now, so that the view fills before the first request."""
        call: Any = self._engines.options(method_name="ping").remote()
        with suppress(Exception):
            await asyncio.wait_for(call, _PRIME_S)
        call.cancel()

    @asynccontextmanager
    async def run(self, answers: list[Answer]) -> AsyncIterator[Job]:
        """Enter once every answer is accepted. Leaving cancels whatever is unfinished."""
        job = Job(answers)
        # Serve's router tells waiting calls apart by the id of the HTTP request that made them,
        # and strands all but one of several. Out of that request's context, each gets its own id.
        tasks = [
            asyncio.create_task(self._complete(job, index), context=Context())
            for index in range(len(answers))
        ]
        try:
            await job.until(lambda: len(job.replicas) == len(answers))
            yield job
        finally:
            for task in tasks:
                task.cancel()

    async def _complete(self, job: Job, index: int) -> None:
        answer, failures = job.answers[index], 0
        try:
            while not answer.finished:
                before = answer.tokens
                try:
                    await self._attempt(job, index)
                except (RayActorError, WorkerError):
                    failures = 1 if answer.tokens > before else failures + 1
                    if failures >= _ATTEMPTS:
                        raise ApiError(503, "Replicas kept failing under this request.") from None
        except Exception as error:
            job.notify(error)

    async def _attempt(self, job: Job, index: int) -> None:
        """Follow what is left of an answer on one replica."""
        answer = job.answers[index]
        request = answer.remainder(uuid.uuid4().hex)
        stream: Any = self._generate.remote(request=request)
        try:
            update = await self._acceptance(stream)
            job.replicas.setdefault(index, update.replica)
            computing = set(request.outputs)
            while True:
                self.view.observe(request.id, update.replica, update.load)
                for output in update.outputs:
                    if output.finish == "error":
                        raise ApiError(500, "The model's logits for this request are not finite.")
                    answer.add(output)
                    if output.finish:
                        computing.remove(output.choice)
                job.notify()
                # An engine knows nothing of stop strings. Once half of its work is for choices
                # that they have ended, the others are better off as a new request.
                wanted = sum(not answer.choices[choice].finish_reason for choice in computing)
                if 2 * wanted <= len(computing):
                    return
                update = await anext(stream)
        finally:
            self.view.withdraw(request.id)
            stream.cancel()

    async def _acceptance(self, stream: Any) -> Update:
        try:
            async with asyncio.timeout(self._timeout_s):
                first: Update | RequestError = await anext(stream)
        except TimeoutError:
            reason = f"No replica could take the request within {self._timeout_s:g} s."
            raise ApiError(503, reason) from None
        if isinstance(first, RequestError):
            raise first
        return first
