"""Middleware that turns exceptions into replies, counts requests, and logs them without text."""

import asyncio
import json
import re
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replica.logger import logger
from serve_app.client.request_state import RequestState
from serve_app.http.auth import tenant_of
from serve_app.http.errors import as_api_error, log_unexpected
from serve_app.observability.meters import Meters
from serve_app.observability.tracing import Tracer

# Keys in an ASGI scope. The meters are those of the request's model.
REQUEST_STATE, METERS = "warmroute.request_state", "warmroute.meters"
_CLIENT_LEFT = 499
_POLLED = "/health", "/metrics", "/fleet", "/dashboard/data"  # logged only when they fail
_PLAIN = re.compile(r"[\w./:,-]+", re.ASCII)


class RequestLog:
    def __init__(self, app: ASGIApp, gateway: str, meters: Meters, tracer: Tracer | None) -> None:
        """`meters` count the requests whose model is not known."""
        self._app, self._gateway, self._meters, self._tracer = app, gateway, meters, tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, complete = time.monotonic(), 0, False
        request_id = Headers(scope=scope).get("x-request-id", "")  # Serve's, or the client's own

        async def send_and_record(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                header = b"x-warmroute-gateway", self._gateway.encode()
                message["headers"] = [*message["headers"], header]
            else:
                complete = not message.get("more_body")
            await send(message)

        failure: BaseException | None = None
        try:
            await self._app(scope, receive, send_and_record)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = error
            if status:  # too late for an error reply, so break the connection
                raise asyncio.CancelledError from None
            await as_api_error(error).response(scope)(scope, receive, send_and_record)
        finally:
            state: RequestState | None = scope.get(REQUEST_STATE)
            if failure := failure or (state.failure if state else None):
                status = as_api_error(failure).status
                log_unexpected(failure)
            elif not complete:
                status = _CLIENT_LEFT
            self._record(scope, request_id, status, began, state)

    def _record(
        self, scope: Scope, request_id: str, status: int, began: float, state: RequestState | None
    ) -> None:
        route = getattr(scope.get("route"), "path", "other")  # not the path, which is anyone's text
        if route in _POLLED and status == 200:
            return
        meters, tenant = scope.get(METERS, self._meters), tenant_of(scope).name
        meters.requests.labels(route, status).inc()
        if tenant and route in meters.routes:
            meters.tenant_requests.labels(tenant, status).inc()
        fields: dict[str, Any] = {"id": request_id[:200], "route": route, "status": status}
        fields["ms"] = _milliseconds(time.monotonic() - began)
        if state:
            usage, observer = state.usage(), state.observer
            fields |= {
                "replica": ",".join(state.replica_names()) or None,
                "queue_ms": _milliseconds(observer.queue_s),
                "first_token_ms": _milliseconds(observer.first_token_s),
                "prompt_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "completion_tokens": usage.completion_tokens,
                "resumes": observer.resumes,
                "cache": observer.reason,
                "model": observer.model,
            }
        fields["tenant"] = tenant or None
        if self._tracer:
            fields["trace"] = self._tracer.record(scope, route, status, began, state)
        pairs = (f"{name}={_quoted(str(v))}" for name, v in fields.items() if v is not None)
        logger.info(f"request {' '.join(pairs)}")


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)


def _quoted(value: str) -> str:
    return value if _PLAIN.fullmatch(value) else json.dumps(value)
