"""What a request may ask of a gateway. These are checked before anything is tokenized."""

from typing import Any

from starlette.requests import Request

from replica.errors import RequestError
from serve_app.http.errors import ApiError

BODY_BYTES = 16 << 20
JSON_DEPTH = 64
MESSAGES = 16_384
TOOLS = 1024
PROMPTS = 1024
CHOICES = 4096  # prompts times n
# Serve's proxy buffers whatever a client does not read, so a reply's size is what bounds that.
REPLY_ENTRIES = 1 << 22


async def read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    body = bytearray()
    if size <= BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if (size := len(body)) > BODY_BYTES:
                break
    if size > BODY_BYTES:
        raise ApiError(413, f"The body may have {BODY_BYTES} bytes at most.", code="body_too_large")
    return bytes(body)


def check_depth(content: Any) -> None:
    level = [content]
    for _ in range(JSON_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return
    raise too_deep()


def too_deep() -> RequestError:
    return RequestError(f"The body's JSON may be {JSON_DEPTH} levels deep at most.")


def check_entries(param: str, entries: int) -> None:
    if entries > REPLY_ENTRIES:
        reason = f"A reply may have {REPLY_ENTRIES} tokens and alternatives at most."
        raise RequestError(reason, param)
