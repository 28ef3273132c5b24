"""The HTTP routes. Parsing and tokenizing run off the event loop, which carries the streams."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from replica.model_config.spec import ModelSpec
from serve_app.api.bodies import read_json
from serve_app.api.explain import Explainer
from serve_app.api.prompts import Prompts
from serve_app.api.replies import Reply
from serve_app.client.dispatcher import Dispatcher
from serve_app.client.request_state import RequestState
from serve_app.http import openapi
from serve_app.http.admission import AdmissionController
from serve_app.http.auth import RequireKey
from serve_app.http.errors import as_api_error
from serve_app.http.limits import read_body
from serve_app.observability import dashboard
from serve_app.observability.aggregator_client import AggregatorClient
from serve_app.observability.meters import Meters
from serve_app.observability.metrics import Metrics
from serve_app.observability.misses.classifier import MissClassifier
from serve_app.observability.request_log import JOB, RequestLog

_Content: TypeAlias = dict[str, Any]


def create_app(
    gateway: str, spec: ModelSpec, engines: DeploymentHandle[Any], key_digest: bytes | None
) -> Starlette:
    meters, prompts = Meters(), Prompts(spec)
    fleet = Dispatcher(spec, engines, meters)
    admission = AdmissionController(spec.settings, fleet.view)
    meters.queued.set_function(lambda: admission.queued)
    ledger = AggregatorClient()
    metrics = Metrics(gateway, spec.settings, meters, fleet.view, ledger)
    judge = MissClassifier(spec.settings, ledger, meters)
    explainer = Explainer(spec.settings, fleet.view, engines, judge)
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

    def generation(prepare: Callable[[_Content], Reply]) -> "_Generation":
        return _Generation(prepare, admission, fleet, lambda: RequestState(meters, judge))

    async def converted(request: Request, convert: Callable[[_Content], Any]) -> Any:
        raw = await read_body(request)
        with admission.place():
            return await asyncio.wrap_future(converter.submit(lambda: convert(read_json(raw))))

    def conversion(convert: Callable[[_Content], _Content]) -> Callable[[Request], Any]:
        return partial(converted, convert=lambda content: JSONResponse(convert(content)))

    async def explain(request: Request) -> Response:
        return JSONResponse(await explainer.explain(await converted(request, prompts.any_kind)))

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
        own = {"gateway": gateway, "queued": admission.queued}
        return JSONResponse(dashboard.describe(spec, fleet.view.snapshot()) | own)

    async def page(_: Request) -> Response:
        return dashboard.page()

    async def page_data(_: Request) -> Response:
        await metrics.report()
        (moments, hottest), replicas = await ledger.call("overview"), fleet.view.snapshot()
        size = spec.settings.block_size
        prefixes = [dashboard.describe_prefix(hot, size, replicas) for hot in hottest]
        more = {"block_size": size, "moments": moments, "prefixes": prefixes}
        return JSONResponse(dashboard.describe(spec, replicas) | more)

    async def specification(_: Request) -> Response:
        return JSONResponse(await asyncio.to_thread(openapi.describe, routes, spec.name))

    async def no_such_route(_: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    middleware = [Middleware(RequestLog, gateway, meters)]
    if key_digest:
        middleware.append(Middleware(RequireKey, key_digest))
    post = partial(Route, methods=["POST"])
    routes = [
        post("/v1/chat/completions", generation(prompts.chat), name="Answer a chat"),
        post("/v1/completions", generation(prompts.complete), name="Continue a prompt"),
        post("/v1/responses", generation(prompts.respond), name="Make a response"),
        post("/v1/cache/explain", explain, name="Say what a request would reuse"),
        post("/tokenize", conversion(prompts.tokenize), name="Turn text into tokens"),
        post("/detokenize", conversion(prompts.detokenize), name="Turn tokens into text"),
        Route("/v1/models", models, name="List the models"),
        Route("/v1/models/{model:path}", model, name="Describe the model"),
        Route("/health", health, name="Check the gateway"),
        Route("/metrics", scrape, name="Scrape the fleet's metrics"),
        Route("/fleet", describe, name="List the replicas"),
        Route("/dashboard", page, name="Open the live page"),
        Route("/dashboard/data", page_data, name="Read the live page's figures"),
        Route("/openapi.json", specification, name="Read this description"),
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
        self,
        prepare: Callable[[_Content], Reply],
        admission: AdmissionController,
        fleet: Dispatcher,
        new_job: Callable[[], RequestState],
    ) -> None:
        self._prepare, self._admission = prepare, admission
        self._fleet, self._new_job = fleet, new_job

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
        job = scope[JOB] = self._new_job()
        with ExitStack() as running:
            with self._admission.place():
                reply = await asyncio.to_thread(lambda: self._prepare(read_json(raw)))
                job.answers, job.origins = reply.answers, reply.origins
                running.enter_context(self._fleet.run(job))
                await job.until(lambda: job.begun)
            await reply.send(job, send)
