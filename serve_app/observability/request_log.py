"""Answers whatever a request raises, counts it, and logs one line that holds none of its text."""

import asyncio
import json
import re
import time
import traceback
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replica.logger import logger
from serve_app.client.request_state import RequestState
from serve_app.http.errors import as_api_error, is_expected
from serve_app.observability.meters import Meters

JOB = "warmroute.job"  # its key in a request's scope
_CLIENT_LEFT = 499
_POLLED = "/health", "/metrics", "/fleet", "/dashboard/data"  # logged only when they fail
_PLAIN = re.compile(r"[\w./:,-]+", re.ASCII)


class RequestLog:
    def __init__(self, app: ASGIApp, gateway: str, meters: Meters) -> None:
        self._app, self._gateway, self._meters = app, gateway, meters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, whole = time.monotonic(), 0, False
        request_id = Headers(scope=scope).get("x-request-id", "")  # Serve's, or the client's own

        async def watched(message: Message) -> None:
            nonlocal status, whole
            if message["type"] == "http.response.start":
                status = message["status"]
                ours = b"x-warmroute-gateway", self._gateway.encode()
                message["headers"] = [*message["headers"], ours]
            else:
                whole = not message.get("more_body")
            await send(message)

        failure: BaseException | None = None
        try:
            await self._app(scope, receive, watched)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = error
            if status:  # too late for an answer; a broken connection at least shows
                raise asyncio.CancelledError from None
            await as_api_error(error).response()(scope, receive, watched)
        finally:
            job: RequestState | None = scope.get(JOB)
            if failure := failure or (job.failure if job else None):
                status = as_api_error(failure).status
                _log_if_unexpected(failure)
            elif not whole:
                status = _CLIENT_LEFT
            self._record(scope, request_id, status, time.monotonic() - began, job)

    def _record(
        self, scope: Scope, request_id: str, status: int, seconds: float, job: RequestState | None
    ) -> None:
        route = getattr(scope.get("route"), "path", "other")  # not the path, which is anyone's text
        if route in _POLLED and status == 200:
            return
        self._meters.requests.labels(route, status).inc()
        fields: dict[str, Any] = {"id": request_id[:200], "route": route, "status": status}
        fields["ms"] = _milliseconds(seconds)
        if job and job.answers:
            fields |= {
                "replica": ",".join(dict.fromkeys(job.replicas.values())) or None,
                "queue_ms": _milliseconds(job.queue_s),
                "first_token_ms": _milliseconds(job.first_token_s),
                "prompt_tokens": sum(len(answer.request.prompt) for answer in job.answers),
                "cached_tokens": sum(answer.cached_tokens for answer in job.answers),
                "completion_tokens": sum(answer.tokens for answer in job.answers),
                "resumes": job.resumes,
                "cache": job.reason,
            }
        pairs = (f"{name}={_quoted(str(v))}" for name, v in fields.items() if v is not None)
        logger.info(f"request {' '.join(pairs)}")


def _log_if_unexpected(error: BaseException) -> None:
    """Its message is left out, because that may quote the prompt."""
    if not is_expected(error):
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error(f"A request raised {type(error).__name__}:\n{frames}")


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)


def _quoted(value: str) -> str:
    return value if _PLAIN.fullmatch(value) else json.dumps(value)
