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
from serve_app.http.errors import as_api_error, log_unexpected
from serve_app.observability.meters import Meters

REQUEST_STATE = "warmroute.request_state"  # its key in an ASGI scope
_CLIENT_LEFT = 499
_POLLED = "/health", "/metrics", "/fleet", "/dashboard/data"  # logged only when they fail
_PLAIN = re.compile(r"[\w./:,-]+", re.ASCII)


class RequestLog:
    def __init__(self, app: ASGIApp, gateway: str, meters: Meters) -> None:
        self._app, self._gateway, self._meters = app, gateway, meters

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
            self._record(scope, request_id, status, time.monotonic() - began, state)

    def _record(
        self, scope: Scope, request_id: str, status: int, seconds: float, state: RequestState | None
    ) -> None:
        route = getattr(scope.get("route"), "path", "other")  # not the path, which is anyone's text
        if route in _POLLED and status == 200:
            return
        self._meters.requests.labels(route, status).inc()
        fields: dict[str, Any] = {"id": request_id[:200], "route": route, "status": status}
        fields["ms"] = _milliseconds(seconds)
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
            }
        pairs = (f"{name}={_quoted(str(v))}" for name, v in fields.items() if v is not None)
        logger.info(f"request {' '.join(pairs)}")


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)


def _quoted(value: str) -> str:
    return value if _PLAIN.fullmatch(value) else json.dumps(value)
