"""The gateway's Starlette app: its parts, put together, and its routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from replica.logger import logger
from serve_app.api.explain import render_any
from serve_app.api.json_pieces import encode
from serve_app.api.messages.request import count_tokens
from serve_app.api.models import describe_model, model_list
from serve_app.api.registry import GENERATION_APIS, GenerationApi
from serve_app.api.renderer import Renderer
from serve_app.api.tokenize import detokenize, tokenize
from serve_app.http import openapi
from serve_app.http.admission import server_stopping
from serve_app.http.auth import KeyDigests, RequireKey, tenant_of
from serve_app.http.body_threads import BodyThreads, while_connected
from serve_app.http.errors import as_api_error
from serve_app.http.generation import GenerationEndpoint
from serve_app.http.limits import read_body
from serve_app.http.paths import ForgiveSlashes
from serve_app.http.rate_headers import RATE_LIMIT_HEADERS
from serve_app.models.catalog import Catalog
from serve_app.models.served_model import ModelBackend, ServedModel
from serve_app.models.unavailable import UnavailableModel
from serve_app.observability.fleet_routes import FleetRoutes
from serve_app.observability.request_log import METERS, RequestLog
from serve_app.observability.tracing import make_tracer
from serve_app.tenants.directory import TenantDirectory
from serve_app.tenants.limiter import TenantLimiter
from serve_app.tenants.tenant import OPERATOR, Tenant

_T = TypeVar("_T")

_EXPOSED_HEADERS = "x-request-id", "x-warmroute-gateway", "x-warmroute-replica", "retry-after"
_LAST_EVENTS_S = 1.0  # for the error events to be written, once the time to drain is up


class Gateway:
    def __init__(
        self,
        name: str,
        backends: Sequence[ModelBackend],
        unavailable: Sequence[UnavailableModel] = (),
    ) -> None:
        """The first backend is the main model's, whose settings are also the gateway's."""
        self._name, self._served = name, [ServedModel(name, backend) for backend in backends]
        self._main, self._catalog = self._served[0], Catalog(self._served, unavailable)
        self._settings, aggregator = self._main.spec.settings, self._main.aggregator
        self._threads, self._limiter = BodyThreads(), TenantLimiter(name, aggregator)
        self._tenants = None
        if path := self._settings.tenants_file:
            self._tenants = TenantDirectory(path, aggregator, self._on_tenants_loaded)
        self._fleet = FleetRoutes(name, self._catalog, self._tenants)
        self._tracer = make_tracer(self._settings.otlp_traces_endpoint, name)

    def app(self, keys: KeyDigests) -> Starlette:
        routes = self._routes()
        # The live page's links are relative, so its own address must be exact.
        paths = {route.path for route in routes} - {"/dashboard"}
        middleware = [Middleware(ForgiveSlashes, paths)]
        if origins := self._settings.allowed_origins:
            cors = Middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=(*_EXPOSED_HEADERS, *RATE_LIMIT_HEADERS),
            )
            middleware.append(cors)  # outside the log's, so that a page can read errors too
        middleware.append(Middleware(RequestLog, self._name, self._main.meters, self._tracer))
        if self._tenants:
            self._tenants.own_keys = keys
        if any(keys) or self._tenants:
            middleware.append(Middleware(RequireKey, keys, self._tenants))
        return Starlette(
            routes=routes,
            middleware=middleware,
            lifespan=self._lifespan,
            exception_handlers={HTTPException: _routing_error},
        )

    async def drain(self) -> None:
        """Refuse new requests. Give the open ones `shutdown_timeout_s`, and then an error."""
        for model in self._served:
            model.admission.is_stopping = True
        await self._until_idle(self._settings.shutdown_timeout_s)
        for model in self._served:
            model.dispatcher.fail_all(server_stopping())
        await self._until_idle(_LAST_EVENTS_S)
        if self._tracer:
            await self._tracer.flush()

    async def _until_idle(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not all(model.is_idle for model in self._served):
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
            Route("/v1/models/{model:path}", self._model, name="Describe a model"),
            Route("/health", self._health, name="Check the gateway"),
            *self._fleet.routes(),
            Route("/openapi.json", self._openapi, name="Read this description"),
        ]

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        work = [coroutine for model in self._served for coroutine in model.background_work()]
        if self._tenants:
            await self._tenants.refresh()
            work += self._tenants.run(), self._limiter.run()
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        yield
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(model.metrics.report() for model in self._served))
        if self._tracer:
            await self._tracer.flush()

    def _on_tenants_loaded(self, tenants: Collection[Tenant]) -> None:
        for tenant in OPERATOR, *tenants:
            for model in self._served:
                model.meters.of_tenant(tenant.name)  # so that its series start at 0
            if unknown := sorted(name for name in tenant.models or () if name not in self._catalog):
                logger.warning(f"tenants event=unknown_models {tenant.name!r} lists {unknown}")

    def _generation(self, api: GenerationApi) -> GenerationEndpoint:
        return GenerationEndpoint(api, self._catalog, self._threads, self._limiter)

    def _conversion(
        self, convert: Callable[[Renderer, dict[str, Any]], dict[str, Any]]
    ) -> Callable[[Request], Awaitable[Response]]:
        def respond(renderer: Renderer, content: dict[str, Any]) -> Response:
            return Response(encode(convert(renderer, content)), media_type="application/json")

        async def handle(request: Request) -> Response:
            _, response = await self._in_thread(request, respond)
            return response

        return handle

    async def _in_thread(
        self, request: Request, work: Callable[[Renderer, dict[str, Any]], _T]
    ) -> tuple[ServedModel, _T]:
        """Call `work` on the request's body, with the renderer of the model that it is for."""
        raw, tenant = await read_body(request), tenant_of(request.scope)

        def job(content: dict[str, Any]) -> _T:
            return work(self._catalog.renderer(tenant, content), content)

        async def run() -> tuple[ServedModel, _T]:
            model = await self._catalog.model_of(tenant, raw, self._threads)
            request.scope[METERS] = model.meters
            with model.admission.queued(tenant.share):
                return model, await self._threads.run(job, raw)

        return await while_connected(request.receive, run())

    async def _explain(self, request: Request) -> Response:
        render = partial(render_any, request.headers, tenant_of(request.scope).share)
        model, prompt = await self._in_thread(request, render)
        return JSONResponse(await model.explainer.explain(prompt))

    async def _models(self, request: Request) -> Response:
        cards = self._catalog.cards(tenant_of(request.scope))
        return JSONResponse(model_list(cards, request.query_params))

    async def _model(self, request: Request) -> Response:
        card = self._catalog.card(tenant_of(request.scope), request.path_params["model"])
        return JSONResponse(describe_model(card))

    async def _health(self, _: Request) -> Response:
        if self._main.admission.is_stopping:
            raise server_stopping()
        return JSONResponse({"status": "ok"})

    async def _openapi(self, request: Request) -> Response:
        names = [card.name for card in self._catalog.cards(tenant_of(request.scope))]
        return JSONResponse(await asyncio.to_thread(openapi.describe, self._routes(), names))


async def _routing_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope)
