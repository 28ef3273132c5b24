"""The gateway's Starlette app: its parts, put together, and its routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from serve_app.api.explain import Explainer, render_any
from serve_app.api.json_pieces import encode
from serve_app.api.messages.request import count_tokens
from serve_app.api.models import find_model, model_list
from serve_app.api.registry import GENERATION_APIS, GenerationApi
from serve_app.api.renderer import Renderer
from serve_app.api.tokenize import detokenize, tokenize
from serve_app.client.dispatcher import Dispatcher
from serve_app.client.engine_client import EngineClient
from serve_app.client.replica_monitor import ReplicaMonitor
from serve_app.http import openapi
from serve_app.http.admission import AdmissionController, server_stopping
from serve_app.http.auth import RequireKey
from serve_app.http.body_threads import BodyThreads, while_connected
from serve_app.http.errors import as_api_error
from serve_app.http.generation import GenerationEndpoint
from serve_app.http.limits import read_body
from serve_app.http.paths import ForgiveSlashes
from serve_app.observability import dashboard
from serve_app.observability.aggregator_client import AggregatorClient
from serve_app.observability.meters import Meters
from serve_app.observability.metrics import FleetMetrics
from serve_app.observability.misses.classifier import MissClassifier
from serve_app.observability.request_log import RequestLog
from serve_app.observability.request_observer import RequestObserver

_T = TypeVar("_T")

_EXPOSED_HEADERS = "x-request-id", "x-warmroute-gateway", "x-warmroute-replica", "retry-after"
_LAST_EVENTS_S = 1.0  # for the error events to be written, once the time to drain is up


class Gateway:
    def __init__(
        self, name: str, renderer: Renderer, client: EngineClient, aggregator: AggregatorClient
    ) -> None:
        self._name, self._renderer, self._client = name, renderer, client
        self._spec, settings = renderer.spec, renderer.spec.settings
        self._aggregator = aggregator
        self._monitor = ReplicaMonitor(name, client)
        self._dispatcher = Dispatcher(self._spec, client, self._monitor)
        self._admission = AdmissionController(settings, client.view)
        self._meters = meters = Meters([api.path for api in GENERATION_APIS])
        meters.queued.set_function(lambda: self._admission.num_queued)
        self._metrics = FleetMetrics(name, settings, meters, client.view, aggregator)
        self._classifier = MissClassifier(settings, aggregator, meters)
        self._explainer = Explainer(settings, client, self._classifier)
        self._threads = BodyThreads()

    def app(self, key_digest: bytes | None) -> Starlette:
        routes = self._routes()
        # The live page's links are relative, so its own address must be exact.
        paths = {route.path for route in routes} - {"/dashboard"}
        middleware = [Middleware(ForgiveSlashes, paths)]
        if origins := self._spec.settings.allowed_origins:
            cors = Middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=_EXPOSED_HEADERS,
            )
            middleware.append(cors)  # outside the log's, so that a page can read errors too
        middleware.append(Middleware(RequestLog, self._name, self._meters))
        if key_digest:
            middleware.append(Middleware(RequireKey, key_digest))
        return Starlette(
            routes=routes,
            middleware=middleware,
            lifespan=self._lifespan,
            exception_handlers={HTTPException: _routing_error},
        )

    async def drain(self) -> None:
        """Refuse new requests. Give the open ones `shutdown_timeout_s`, and then an error."""
        self._admission.is_stopping = True
        await self._until_idle(self._spec.settings.shutdown_timeout_s)
        self._dispatcher.fail_all(server_stopping())
        await self._until_idle(_LAST_EVENTS_S)

    async def _until_idle(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._admission.num_queued or not self._dispatcher.is_idle:
            if time.monotonic() >= deadline:
                return
            await asyncio.sleep(0.05)

    def _routes(self) -> list[Route]:
        post = partial(Route, methods=["POST"])
        return [
            *(post(api.path, self._generation(api), name=api.summary) for api in GENERATION_APIS),
            post(
                "/v1/messages/count_tokens",
                self._conversion(count_tokens),
                name="Count a message's tokens",
            ),
            post("/v1/cache/explain", self._explain, name="Say what a request would reuse"),
            post("/tokenize", self._conversion(tokenize), name="Turn text into tokens"),
            post("/detokenize", self._conversion(detokenize), name="Turn tokens into text"),
            Route("/v1/models", self._models, name="List the models"),
            Route("/v1/models/{model:path}", self._model, name="Describe the model"),
            Route("/health", self._health, name="Check the gateway"),
            Route("/metrics", self._scrape, name="Scrape the fleet's metrics"),
            Route("/fleet", self._fleet, name="List the replicas"),
            Route("/dashboard", self._page, name="Open the live page"),
            Route("/dashboard/data", self._page_data, name="Read the live page's figures"),
            Route("/openapi.json", self._openapi, name="Read this description"),
        ]

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        self._renderer.replayer.memory.share(self._aggregator)
        work = self._client.run(), self._monitor.run(), self._metrics.keep_reporting()
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        yield
        for task in tasks:
            task.cancel()
        await self._metrics.report()

    def _generation(self, api: GenerationApi) -> GenerationEndpoint:
        observer = partial(RequestObserver, self._meters, self._classifier, self._client.view)
        return GenerationEndpoint(
            api, self._renderer, self._admission, self._threads, self._dispatcher, observer
        )

    def _conversion(
        self, convert: Callable[[Renderer, dict[str, Any]], dict[str, Any]]
    ) -> Callable[[Request], Awaitable[Response]]:
        def respond(content: dict[str, Any]) -> Response:
            return Response(encode(convert(self._renderer, content)), media_type="application/json")

        return partial(self._in_thread, work=respond)

    async def _in_thread(self, request: Request, work: Callable[[dict[str, Any]], _T]) -> _T:
        raw = await read_body(request)
        with self._admission.queued():
            return await while_connected(request.receive, self._threads.run(work, raw))

    async def _explain(self, request: Request) -> Response:
        render = partial(render_any, self._renderer, request.headers)
        prompt = await self._in_thread(request, render)
        return JSONResponse(await self._explainer.explain(prompt))

    async def _models(self, request: Request) -> Response:
        return JSONResponse(model_list(self._spec, request.query_params))

    async def _model(self, request: Request) -> Response:
        return JSONResponse(find_model(self._spec, request.path_params["model"]))

    async def _health(self, _: Request) -> Response:
        if self._admission.is_stopping:
            raise server_stopping()
        return JSONResponse({"status": "ok"})

    async def _scrape(self, _: Request) -> Response:
        return Response(await self._metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _fleet(self, _: Request) -> Response:
        fleet = dashboard.describe_fleet(self._spec, self._client.view.snapshot())
        return JSONResponse(fleet | {"gateway": self._name, "queued": self._admission.num_queued})

    async def _page(self, _: Request) -> Response:
        return dashboard.page()

    async def _page_data(self, _: Request) -> Response:
        await self._metrics.report()
        overview = await self._aggregator.call("overview")
        return JSONResponse(dashboard.page_data(self._spec, self._client.view.snapshot(), overview))

    async def _openapi(self, _: Request) -> Response:
        return JSONResponse(
            await asyncio.to_thread(openapi.describe, self._routes(), self._spec.names)
        )


async def _routing_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope)
