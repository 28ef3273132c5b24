"""Sends a reply whose body is encoded as it goes, and lets other requests run meanwhile."""

import asyncio
import time
from collections.abc import Iterable

from starlette.types import Send

_CHUNK_BYTES = 1 << 20
_TURN_S = 0.002  # on the event loop, before the others get theirs


class ReplyWriter:
    """A body that ends within its first chunk is sent with a `content-length`."""

    def __init__(self, send: Send, headers: dict[str, str]) -> None:
        self._send, self._body = send, bytearray()
        self._headers: dict[str, str] | None = headers  # None once they are sent
        self._sent_at = time.monotonic()

    @property
    def silent_s(self) -> float:
        """How long it has sent nothing."""
        return time.monotonic() - self._sent_at

    async def write(self, pieces: Iterable[bytes]) -> None:
        turn_ends = time.monotonic() + _TURN_S
        for piece in pieces:
            self._body += piece
            if len(self._body) >= _CHUNK_BYTES:
                await self.flush()
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_S

    async def flush(self, last: bool = False) -> None:
        if headers := self._headers:
            self._headers = None
            length = {"content-length": str(len(self._body))} if last else {}
            raw = [(name.encode(), value.encode()) for name, value in (headers | length).items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        if self._body or last:
            body, self._body = bytes(self._body), bytearray()
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
            self._sent_at = time.monotonic()
