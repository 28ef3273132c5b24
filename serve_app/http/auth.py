"""Finds who sent a request, by its key. Gateways get only digests, so Ray's state holds no key."""

import hashlib
import os
from typing import TYPE_CHECKING, NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from replica.errors import SetupError
from replica.settings import Settings
from serve_app.http.errors import ApiError
from serve_app.tenants.tenant import ANYONE, OPERATOR, Tenant

if TYPE_CHECKING:
    from serve_app.tenants.directory import TenantDirectory

KEY_VARIABLE, METRICS_KEY_VARIABLE = "WARMROUTE_API_KEY", "WARMROUTE_METRICS_KEY"
_TENANT = "warmroute.tenant"  # its key in an ASGI scope
_PUBLIC = "/health", "/dashboard"
_FLEET_ROUTES = "/metrics", "/fleet", "/dashboard/data"


class KeyDigests(NamedTuple):
    operator: bytes | None = None
    metrics: bytes | None = None

    @classmethod
    def of(cls, settings: Settings) -> "KeyDigests":
        """Of the settings' keys, or else of those in the environment."""
        return cls._of(settings.api_key, settings.metrics_key)

    def or_from_environment(self) -> "KeyDigests":
        """The builder may have run on another node, without this one's environment."""
        here = self._of(None, None)
        return KeyDigests(self.operator or here.operator, self.metrics or here.metrics)

    @classmethod
    def _of(cls, api_key: str | None, metrics_key: str | None) -> "KeyDigests":
        keys = find_key(api_key), find_key(metrics_key, "metrics_key", METRICS_KEY_VARIABLE)
        if keys[0] and keys[0] == keys[1]:
            raise SetupError("metrics_key must differ from api_key, or it could generate too")
        return cls(*(key_digest(key) if key else None for key in keys))


def find_key(
    setting: str | None = None, name: str = "api_key", variable: str = KEY_VARIABLE
) -> str | None:
    key = os.environ.get(variable) if setting is None else setting
    if key is None:
        return None
    key = key.strip()  # a secret that was made from a file often ends in a newline
    if not key or not key.isascii() or not key.isprintable():
        raise SetupError(f"{name} and {variable} must be printable ASCII, and not empty")
    return key


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def tenant_of(scope: Scope) -> Tenant:
    tenant: Tenant = scope.get(_TENANT, ANYONE)
    return tenant


class RequireKey:
    """It compares digests, so the time that a comparison takes tells nothing of a key."""

    def __init__(self, app: ASGIApp, keys: KeyDigests, tenants: "TenantDirectory | None") -> None:
        self._app, self._keys, self._tenants = app, keys, tenants
        self._is_open = not (keys.operator or tenants)  # but for /metrics, which has a key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if path not in _PUBLIC and (path == "/metrics" or not self._is_open):
                self._authorize(scope, path)
        await self._app(scope, receive, send)

    def _authorize(self, scope: Scope, path: str) -> None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send both if they have both, and one may be meant for a proxy.
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        digests = [key_digest(key) for key in map(str.strip, keys) if key]
        by_key = self._tenants.by_key if self._tenants else {}
        if self._keys.operator in digests:
            scope[_TENANT] = OPERATOR if self._tenants else ANYONE
        elif self._keys.metrics in digests:
            if path != "/metrics":
                raise _forbidden("This key can only scrape /metrics.")
        elif by_key is None and digests:
            reason = "The server cannot read its tenants file. Its log gives the reason."
            raise ApiError(503, reason, code="tenants_unreadable", headers={"retry-after": "5"})
        elif by_key and (tenant := next(filter(None, map(by_key.get, digests)), None)):
            scope[_TENANT] = tenant
            if path in _FLEET_ROUTES:
                raise _forbidden(f"Only the operator's key can read {path}.")
        else:
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' "
                "or as 'x-api-key: KEY'.",
                code="invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )


def _forbidden(reason: str) -> ApiError:
    return ApiError(403, reason, code="permission_denied")
