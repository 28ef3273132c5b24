"""OpenTelemetry traces: a span for each request, with its queue, prefill and decode inside.

They are made when the request ends, from the times that the log has too. None holds a user's text.
"""

import asyncio
import os
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import Scope

from replica.logger import logger
from serve_app import version
from serve_app.client.request_state import RequestState
from serve_app.http.auth import tenant_of

_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
_FLUSH_S = 2


class Tracer:
    def __init__(self, endpoint: str | None, gateway: str) -> None:
        """With no `endpoint`, the exporter takes OpenTelemetry's variables."""
        # Imported here, so that a server with no traces does not load them.
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        if endpoint and not urlsplit(endpoint).path.strip("/"):
            endpoint = urlsplit(endpoint)._replace(path="/v1/traces").geturl()
        resource = Resource.create({"service.version": version(), "service.instance.id": gateway})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "warmroute"}))
        # Not the global provider, which Ray may set. An exit must not wait for a dead collector.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_FLUSH_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("warmroute")

    def record(
        self, scope: Scope, route: str, status: int, began: float, state: RequestState | None
    ) -> str | None:
        """`began` is a time of `time.monotonic`. Return the trace's id, if it is sampled."""
        now, now_ns = time.monotonic(), time.time_ns()

        def epoch_ns(moment: float) -> int:
            return now_ns - round(1e9 * (now - moment))

        # Without `tracestate`, which is the client's own text.
        carrier = {"traceparent": Headers(scope=scope).get("traceparent", "")}
        parent = TraceContextTextMapPropagator().extract(carrier)
        name = route if route == "other" or status == 405 else f"{scope['method']} {route}"
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, start_time=epoch_ns(began))
        if not span.is_recording():
            return None
        span.set_attributes(_attributes(scope, route, status, state))
        if status >= 500:
            span.set_status(StatusCode.ERROR)
        inside = set_span_in_context(span)
        for phase, start, end in _phases(state, now) if state else ():
            self._tracer.start_span(phase, inside, start_time=epoch_ns(start)).end(epoch_ns(end))
        span.end(now_ns)
        return format_trace_id(span.get_span_context().trace_id)

    async def flush(self) -> None:
        await asyncio.to_thread(self._provider.force_flush, 1000 * _FLUSH_S)


def make_tracer(endpoint: str | None, gateway: str) -> Tracer | None:
    is_in_environment = any(map(os.environ.get, _VARIABLES))
    if not (endpoint or (is_in_environment and os.environ.get("OTEL_TRACES_EXPORTER") != "none")):
        return None
    try:
        return Tracer(endpoint, gateway)
    except ValueError as error:
        logger.error(f"There will be no traces, since an OTEL_ variable is wrong: {error}")
        return None


def _phases(state: RequestState, now: float) -> list[tuple[str, float, float]]:
    """Those that the request has reached, each with its start and its end."""
    observer = state.observer
    offsets = 0.0, observer.queue_s, observer.first_token_s
    starts = [observer.arrived_at + offset for offset in offsets if offset is not None]
    return [*zip(("queue", "prefill", "decode"), starts, [*starts[1:], now], strict=False)]


def _attributes(
    scope: Scope, route: str, status: int, state: RequestState | None
) -> dict[str, Any]:
    found: dict[str, Any] = {"http.route": route, "http.response.status_code": status}
    found["warmroute.tenant"] = tenant_of(scope).name or None
    if state:
        usage, observer = state.usage(), state.observer
        found |= {
            "gen_ai.response.model": observer.model,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "warmroute.replicas": state.replica_names(),
            "warmroute.cache": observer.reason,
            "warmroute.resumes": observer.resumes,
        }
    return {name: value for name, value in found.items() if value is not None}
