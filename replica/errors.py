"""Errors whose messages are written for the user."""


class SetupError(ValueError):
    """The settings, the model or the machine cannot be served."""


class RequestError(ValueError):
    """A request cannot be answered as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message, self.param = message, param

    def __str__(self) -> str:
        return self.message


class TooLongError(RequestError):
    """A prompt is over a limit on its size."""


class ContextLengthError(TooLongError):
    """A prompt does not fit. Each API words this so that its clients shorten the conversation."""

    def __init__(self, message: str, param: str | None, tokens: int, limit: int) -> None:
        """`tokens` may be only a lower bound. It is above `limit`, the longest that would fit."""
        super().__init__(message, param)
        self.args, self.tokens, self.limit = (message, param, tokens, limit), tokens, limit


class WorkerError(RuntimeError):
    """The worker process has ended or hangs."""


def check_count(param: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise RequestError(f"{param} may have {limit} {unit} at most, and has {count}.", param)


def one_line(error: BaseException) -> str:
    """A library's message, to be quoted in one of ours."""
    return " ".join(str(error).split())
