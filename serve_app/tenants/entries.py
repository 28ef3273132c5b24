"""Reads and checks the entries of a tenants file."""

import re
from collections.abc import Container
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from replica.errors import SetupError
from replica.protocol.requests import TenantShare
from replica.settings import Settings
from serve_app.config import first_problem, refuse_unknown
from serve_app.http.auth import KeyDigests
from serve_app.tenants.tenant import OPERATOR, Limits, Tenant
from serve_app.yaml_file import parse_yaml

MAX_FILE_BYTES = 1 << 20
TenantsByKey: TypeAlias = dict[bytes, Tenant]  # by the SHA-256 of each key
_MAX_NAME_LENGTH = 64


def check_name(name: str) -> str:
    if not 0 < len(name := name.strip()) <= _MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"it must be 1 to {_MAX_NAME_LENGTH} printable characters")
    return name


def check_tenant_name(name: str) -> str:
    if (name := check_name(name)) == OPERATOR.name:
        raise ValueError(f"{name} stands for whoever has api_key, so no tenant may have that name")
    return name


def _text(value: Any) -> Any:
    if not isinstance(value, str | list | dict):  # YAML has read 007, no or 2024-01-01 otherwise
        raise ValueError("it must be a text: put it in quotes")
    return value


def _digest(value: Any) -> str:
    """The message leaves the value out, since it may be a key that was pasted by mistake."""
    if not isinstance(value, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", value.strip()):
        raise ValueError("it must be a key's SHA-256 as 64 hex digits, and not the key itself")
    return value.strip()


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _number(value: Any) -> Any:
    """YAML takes 1e6 and 100,000 for texts."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+|[\d.]+[eE]\+?\d+", value):
        return float(value.replace(",", ""))
    return value


_Text = Annotated[str, BeforeValidator(_text)]
_Count = Annotated[int, Field(gt=0, lt=2**53), BeforeValidator(_number)]


class _Entry(BaseModel):
    name: Annotated[_Text, AfterValidator(check_tenant_name)]
    key_sha256: Annotated[list[Annotated[str, BeforeValidator(_digest)]], BeforeValidator(_listed)]
    weight: Annotated[float, Field(ge=0.001, le=1e6), BeforeValidator(_number)] = 1.0
    tokens_per_minute: _Count | None = None
    max_concurrent: _Count | None = None
    models: Annotated[list[_Text], BeforeValidator(_listed)] | None = None
    cache_group: Annotated[_Text, AfterValidator(check_name)] | None = None

    def to_tenant(self) -> Tenant:
        return Tenant(
            name=self.name,
            share=TenantShare(self.name, self.weight),
            # A group that has a tenant's name gets no way into that tenant's cache.
            group=f"group {self.cache_group}" if self.cache_group else f"tenant {self.name}",
            limits=Limits(self.tokens_per_minute, self.max_concurrent),
            models=None if self.models is None else frozenset(self.models),
        )


def check_tenants_file(settings: Settings) -> None:
    """At a server's start, a broken file is an error."""
    if path := settings.tenants_file:
        parse_tenants(read_file(path), path, KeyDigests.of(settings))


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise SetupError(f"{path} may have {MAX_FILE_BYTES} bytes at most")
    return raw


def parse_tenants(raw: bytes, path: str, taken: Container[bytes | None] = ()) -> TenantsByKey:
    """`taken` has the digests of the server's own keys.

    An empty file is an error, since that is also what a file is while it is being saved.
    """
    entries = parse_yaml(raw, path, unique_keys=True)
    if entries is None and b"#" in raw:  # every entry is commented out
        return {}
    if not isinstance(entries, list):
        raise SetupError(f"{path} must be a list, whose entries begin with `- name:`")
    tenants: TenantsByKey = {}
    names = set[str]()
    for number, given in enumerate(entries, 1):
        try:
            entry = _check_entry(given)
            if entry.name in names:
                raise SetupError(f"{entry.name} is there twice: list its keys in one key_sha256")
            names.add(entry.name)
            tenant = entry.to_tenant()
            for digest in map(bytes.fromhex, entry.key_sha256):
                if digest in taken:
                    raise SetupError("one of its keys is api_key or metrics_key")
                if tenants.setdefault(digest, tenant) is not tenant:
                    raise SetupError(f"one of its keys is also that of {tenants[digest].name}")
        except SetupError as error:
            raise SetupError(f"{path}, entry {number}: {error}") from None
    return tenants


def _check_entry(given: Any) -> _Entry:
    if not isinstance(given, dict):
        raise SetupError("it must have a name and a key_sha256")
    given = {str(field).replace("-", "_"): value for field, value in given.items()}
    refuse_unknown(given, [*_Entry.model_fields], "field")
    if "models" in given and given["models"] is None:
        raise SetupError("models is blank: leave it out for all models, or write [] for none")
    try:
        return _Entry.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as invalid:
        raise SetupError(first_problem(invalid, depth=1)) from None
