"""The API key. Gateways are given its digest, so the key itself is in none of Ray's state."""

import hashlib
import hmac
import os

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from replica.errors import SetupError
from serve_app.http.errors import ApiError

KEY_VARIABLE = "WARMROUTE_API_KEY"
_PUBLIC = "/health", "/dashboard"


def find_key(setting: str | None = None) -> str | None:
    key = os.environ.get(KEY_VARIABLE) if setting is None else setting
    if key is None:
        return None
    key = key.strip()  # a secret that was made from a file often ends in a newline
    if not key or not key.isascii() or not key.isprintable():
        raise SetupError(f"api_key and {KEY_VARIABLE} must be printable ASCII, and not empty")
    return key


def key_digest(setting: str | None = None) -> bytes | None:
    key = find_key(setting)
    return None if key is None else _digest(key)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class RequireKey:
    def __init__(self, app: ASGIApp, digest: bytes) -> None:
        self._app, self._digest = app, digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (
            scope["type"] == "http"
            and scope["path"].removeprefix(scope.get("root_path", "")) not in _PUBLIC
        ):
            headers = Headers(scope=scope)
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            # Anthropic's clients send both if they have both, and one may be meant for a proxy.
            keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            if not any(hmac.compare_digest(_digest(key.strip()), self._digest) for key in keys):
                raise ApiError(
                    401,
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' "
                    "or as 'x-api-key: KEY'.",
                    code="invalid_api_key",
                    headers={"www-authenticate": "Bearer"},
                )
        await self._app(scope, receive, send)
