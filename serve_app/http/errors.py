"""Errors in the form that OpenAI's API gives them, and in Anthropic's on its routes."""

import re
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from replica.errors import ContextLengthError, RequestError
from replica.logger import logger

_ANTHROPIC_ROUTES = re.compile(r"/+v1/+messages(/|$)")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
        anthropic_message: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }
        if param and param not in message:  # Anthropic's form has no other place for it
            message = f"{param}: {message}"
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        self.anthropic_body: dict[str, Any] = {
            "type": "error",
            "error": {"type": kind, "message": anthropic_message or message},
        }

    def response(self, scope: Scope) -> JSONResponse:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        body = self.anthropic_body if is_anthropic_route(path) else self.body
        return JSONResponse(body, self.status, self.headers)


def is_anthropic_route(path: str) -> bool:
    return bool(_ANTHROPIC_ROUTES.match(path))


def log_unexpected(error: BaseException) -> None:
    """Log where a bug was raised. Its message is left out, because that may quote the prompt."""
    if not isinstance(error, ApiError | RequestError | HTTPException):
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error(f"A request raised {type(error).__name__}:\n{frames}")


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextLengthError):
        # Claude Code compacts on these very words, with nothing after them.
        words = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
        code = "context_length_exceeded"
        return ApiError(400, error.message, param=error.param, code=code, anthropic_message=words)
    if isinstance(error, RequestError):
        return ApiError(400, error.message, param=error.param)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
    return ApiError(500, "The server met an internal error. Its log has the details.")
