"""What a request may ask of a gateway. These are checked before anything is tokenized."""

import numpy as np
from starlette.requests import Request

from replica.errors import RequestError
from serve_app.http.errors import ApiError

BODY_BYTES = 16 << 20
JSON_DEPTH = 64
JSON_PARTS = 1 << 20  # arrays, objects and keys
FIELDS = 4096
BIASES = 1 << 19  # more than any vocabulary has tokens
MESSAGES = 16_384
TOOLS = 1024
PROMPTS = 1024
CHOICES = 4096  # prompts times n
SCHEMA_CHARACTERS = 64 << 20  # times the prompts
# Serve's proxy buffers whatever a client does not read, so a reply's size is what bounds that.
REPLY_ENTRIES = 1 << 22
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
_NOT_ESCAPES = _NOT_STRUCTURE.translate(None, b"\\/bfnrtu")


async def read_body(request: Request) -> bytes:
    if request.headers.get("content-encoding", "").lower() not in ("", "identity", "utf-8", "utf8"):
        reason = "The body must not be compressed: send it with no Content-Encoding."
        headers = {"accept-encoding": "identity"}
        raise ApiError(415, reason, code="unsupported_encoding", headers=headers)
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
    if not body and "upgrade" in request.headers:
        raise RequestError(
            "Ray Serve's proxy drops the body of a request with an Upgrade header. Use HTTP/1.1 "
            "without one, or start Ray through serve_app.launcher."
        )
    return bytes(body)


def check_structure(text: bytes) -> None:
    """Refuse JSON that is too deep or has too many parts, without parsing it.

    A parser holds the GIL while it makes an object of each part.
    """
    shorter = text.translate(None, _NOT_ESCAPES)  # since `replace` is the slower for each byte
    marks = shorter.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    codes = codes[~np.logical_xor.accumulate(codes == ord('"'))]  # outside of strings
    opens = (codes == ord("[")) | (codes == ord("{"))
    if np.count_nonzero(opens | (codes == ord(":"))) > JSON_PARTS:
        raise RequestError(
            f"The body's JSON may have {JSON_PARTS} arrays, objects and keys at most."
        )
    closes = (codes == ord("]")) | (codes == ord("}"))
    if np.cumsum(opens.view(np.int8) - closes, dtype=np.int32).max(initial=0) > JSON_DEPTH:
        raise RequestError(f"The body's JSON may be {JSON_DEPTH} levels deep at most.")


def check_entries(param: str, entries: int) -> None:
    if entries > REPLY_ENTRIES:
        reason = f"A reply may have {REPLY_ENTRIES} tokens and alternatives at most."
        raise RequestError(reason, param)
