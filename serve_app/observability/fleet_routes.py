"""The routes that show the whole fleet, and so are for its operator."""

import asyncio
from collections import Counter, defaultdict
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from serve_app.models.catalog import Catalog
from serve_app.models.served_model import ServedModel
from serve_app.observability import dashboard
from serve_app.observability.aggregator import Overview
from serve_app.observability.metrics import render_metrics
from serve_app.tenants.directory import TenantDirectory
from serve_app.tenants.tenant import OPERATOR


class FleetRoutes:
    def __init__(self, gateway: str, catalog: Catalog, tenants: TenantDirectory | None) -> None:
        self._gateway, self._catalog, self._tenants = gateway, catalog, tenants
        self._has_extra_models = len(catalog.models) > 1 or bool(catalog.unavailable)

    def routes(self) -> list[Route]:
        return [
            Route("/metrics", self._scrape, name="Scrape the fleet's metrics"),
            Route("/fleet", self._fleet, name="List the replicas"),
            Route("/dashboard", self._page, name="Open the live page"),
            Route("/dashboard/data", self._page_data, name="Read the live page's figures"),
        ]

    async def _scrape(self, _: Request) -> Response:
        models, unavailable = self._catalog.models, self._catalog.unavailable
        families = await asyncio.gather(*(model.metrics.collect() for model in models))
        by_model = {model.spec.name: own for model, own in zip(models, families, strict=True)}
        failing = None
        if self._has_extra_models:
            failing = {model.spec.name: bool(model.client.start_error) for model in models}
            failing |= {model.names[0]: True for model in unavailable}
        refused = bool(self._tenants.problem) if self._tenants else None
        text = await asyncio.to_thread(render_metrics, by_model, failing, refused)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _fleet(self, _: Request) -> Response:
        main, *extra = map(_describe, self._catalog.models)
        fleet = main | {"gateway": self._gateway}
        if self._has_extra_models:
            fleet["extra_models"] = extra + [
                {"model": model.names[0], "replicas": [], "error": model.reason}
                for model in self._catalog.unavailable
            ]
        if self._tenants:
            fleet["tenants_file_error"] = self._tenants.problem
        return JSONResponse(fleet)

    async def _page(self, _: Request) -> Response:
        return dashboard.page()

    async def _page_data(self, request: Request) -> Response:
        """Of the model that the query names, and of the tenants over all models."""
        models = self._catalog.models
        model, _ = self._catalog.find(OPERATOR, request.query_params.get("model"))
        overviews = await asyncio.gather(*map(_overview, models))
        replicas, overview = model.client.view.snapshot(), overviews[models.index(model)]
        data = dashboard.page_data(model.spec, replicas, overview)
        if self._has_extra_models:
            data["error"] = model.client.start_error
        if self._tenants:
            data |= {"tenants": _usage(overviews), "tenants_file_error": self._tenants.problem}
        return JSONResponse(data)


def _describe(model: ServedModel) -> dict[str, Any]:
    fleet = dashboard.describe_fleet(model.spec, model.client.view.snapshot())
    error = {"error": model.client.start_error} if model.client.start_error else {}
    return fleet | {"queued": model.admission.num_queued} | error


async def _overview(model: ServedModel) -> Overview:
    await model.metrics.report()
    overview: Overview = await model.aggregator.call("overview")
    return overview


def _usage(overviews: list[Overview]) -> list[dict[str, Any]]:
    """A row for each tenant, the one that has had most computed first."""
    totals = defaultdict[str, Counter[str]](Counter)
    for overview in overviews:
        for name, usage in overview.tenants.items():
            totals[name].update(usage)

    def computed(name: str) -> int:
        own = totals[name]
        return own["prompt_tokens"] - own["cached_tokens"] + own["generated_tokens"]

    ranked = sorted(totals, key=lambda name: (-computed(name), name))
    return [{"name": name, **totals[name]} for name in ranked]
