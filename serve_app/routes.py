"""The HTTP routes. Parsing and tokenizing run off the event loop, which carries the streams."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from replica.model.spec import ModelSpec
from serve_app.access import RequireKey
from serve_app.admission import Admission
from serve_app.errors import as_api_error
from serve_app.fleet import Fleet
from serve_app.job import Job
from serve_app.limits import read_body
from serve_app.meters import Meters
from serve_app.metrics import Metrics
from serve_app.prompts import Prompts
from serve_app.replies import Reply
from serve_app.request_log import JOB, RequestLog


def create_app(
    gateway: str, spec: ModelSpec, engines: DeploymentHandle[Any], key_digest: bytes | None
) -> Starlette:
    meters, prompts = Meters(), Prompts(spec)
    fleet = Fleet(spec, engines, meters)
    admission = Admission(spec.settings, fleet.view)
    meters.queued.set_function(lambda: admission.queued)
    metrics = Metrics(gateway, spec.settings, meters, fleet.view)
    # These take texts of any length, so they must not take the few threads that prompts have.
    converter = ThreadPoolExecutor(2)
    card = {
        "id": spec.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmroute",
        "max_model_len": spec.max_length,
    }

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        tasks = asyncio.create_task(fleet.watch()), asyncio.create_task(metrics.keep_reporting())
        yield
        for task in tasks:
            task.cancel()
        await metrics.report()

    def generation(path: str, prepare: Callable[[bytes], Reply]) -> Route:
        return Route(path, _Generation(prepare, admission, fleet, meters), methods=["POST"])

    def conversion(path: str, convert: Callable[[bytes], dict[str, Any]]) -> Route:
        async def endpoint(request: Request) -> Response:
            raw = await read_body(request)
            with admission.place():
                return await asyncio.wrap_future(
                    converter.submit(lambda: JSONResponse(convert(raw)))
                )

        return Route(path, endpoint, methods=["POST"])

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        prompts.check_model(request.path_params["model"])
        return JSONResponse(card)

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def scrape(_: Request) -> Response:
        return Response(await metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def describe(_: Request) -> Response:
        return JSONResponse(
            _describe(spec, fleet) | {"gateway": gateway, "queued": admission.queued}
        )

    async def no_such_route(_: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    middleware = [Middleware(RequestLog, gateway, meters)]
    if key_digest:
        middleware.append(Middleware(RequireKey, key_digest))
    routes = [
        generation("/v1/chat/completions", prompts.chat),
        generation("/v1/completions", prompts.complete),
        conversion("/tokenize", prompts.tokenize),
        conversion("/detokenize", prompts.detokenize),
        Route("/v1/models", models),
        Route("/v1/models/{model:path}", model),
        Route("/health", health),
        Route("/metrics", scrape),
        Route("/fleet", describe),
    ]
    return Starlette(
        routes=routes,
        middleware=middleware,
        lifespan=lifespan,
        exception_handlers={HTTPException: no_such_route},
    )


class _Generation:
    """An endpoint whose job ends when its reply does, or when its client leaves."""

    def __init__(
        self, prepare: Callable[[bytes], Reply], admission: Admission, fleet: Fleet, meters: Meters
    ) -> None:
        self._prepare, self._admission = prepare, admission
        self._fleet, self._meters = fleet, meters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._admission.check()
        raw = await read_body(Request(scope, receive))
        answering = asyncio.create_task(self._answer(raw, scope, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect comes
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, raw: bytes, scope: Scope, send: Send) -> None:
        job = scope[JOB] = Job(self._meters)
        with ExitStack() as running:
            with self._admission.place():
                reply = await asyncio.to_thread(self._prepare, raw)
                job.answers = reply.answers
                running.enter_context(self._fleet.run(job))
                await job.until(lambda: job.begun)
            await reply.send(job, send)


def _describe(spec: ModelSpec, fleet: Fleet) -> dict[str, Any]:
    replicas = [
        {
            "id": name,
            "pid": stats.pid,
            "hardware": stats.hardware,
            "running": stats.load.running,
            "waiting": stats.load.waiting,
            "backlog_s": round(stats.load.prefill_tokens * stats.load.token_s, 3),
            "blocks": {
                "total": stats.load.total_blocks,
                "in_use": stats.load.used_blocks,
                "cached": stats.load.cached_blocks,
            },
            "host_blocks": {
                "total": stats.load.host_blocks,
                "cached": stats.load.host_cached_blocks,
            },
        }
        for name, stats in fleet.view.snapshot().items()
    ]
    least, most = spec.settings.min_replicas, spec.settings.most_replicas
    return {"model": spec.name, "min_replicas": least, "max_replicas": most, "replicas": replicas}
