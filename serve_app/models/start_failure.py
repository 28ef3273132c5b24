"""What is said and done when an extra model cannot start."""

from replica.errors import SetupError, WorkerError, one_line
from replica.logger import logger
from serve_app.http.errors import ApiError

_FIRST_RETRY_S, _MAX_RETRY_S = 2, 120


def reason_of(error: Exception) -> str:
    """For the operator. It may have paths."""
    is_ours = isinstance(error, SetupError | WorkerError)
    return one_line(error) if is_ours else f"{type(error).__name__}: {one_line(error)}"


def log_failure(model: str, reason: str) -> None:
    logger.error(f"model event=cannot_start name={model!r}: {reason}")


def refusal(model: str) -> ApiError:
    """For a tenant, who is not told the reason."""
    message = f"The model {model!r} could not start. The server's log says why."
    headers = {"retry-after": "30"}
    return ApiError(503, message, param="model", code="model_unavailable", headers=headers)


def retry_delay_s(failures: int) -> float:
    """After this many in a row. Each try costs the other models a core for some seconds."""
    return min(_FIRST_RETRY_S << (failures - 1), _MAX_RETRY_S)
