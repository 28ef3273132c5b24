"""Errors in the form that OpenAI's API gives them."""

import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from replica.errors import ContextLengthError, RequestError
from replica.logger import logger


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def log_unexpected(error: BaseException) -> None:
    """Log where a bug was raised. Its message is left out, because that may quote the prompt."""
    if not isinstance(error, ApiError | RequestError | HTTPException):
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error(f"A request raised {type(error).__name__}:\n{frames}")


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
        return ApiError(400, error.message, param=error.param, code=code)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
    return ApiError(500, "The server met an internal error. Its log has the details.")
