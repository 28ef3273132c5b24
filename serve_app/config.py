"""Checks settings that come from a Serve config's `args`, from flags or from a file."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from replica.errors import SetupError
from replica.settings import Settings

SETTING_NAMES = [setting.name for setting in fields(Settings)]
# vLLM's names that no similar spelling leads from.
_INSTEAD = {
    "data_parallel_size": "min_replicas and max_replicas",
    "dp": "min_replicas and max_replicas",
    "num_gpu_blocks_override": "kv_cache_tokens",
    "speculative_config": "speculative_tokens",
    "kv_offloading_size": "host_cache_gb",
}
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#*]+")


def parse_settings(args: Mapping[str, Any]) -> Settings:
    refuse_unknown(args, SETTING_NAMES)
    if "allowed_origins" in args:
        args = {**args, "allowed_origins": _origins(args["allowed_origins"] or [])}
    for name in "kv_store", "tenants_file":
        if isinstance(path := args.get(name), str) and (path + "/").startswith("~/"):
            args = {**args, name: f"{_user_home()}{path[1:]}"}
    if isinstance(path := args.get("tenants_file"), str) and path:
        # Its links are kept, since a ConfigMap is updated by changing them.
        args = {**args, "tenants_file": os.path.abspath(path)}
    try:
        return TypeAdapter(Settings).validate_python(dict(args))
    except ValidationError as invalid:
        raise SetupError(first_problem(invalid, depth=1)) from None


def _user_home() -> Path:
    """The launcher gives Ray a home of its own, of links to what is in the user's."""
    home = Path.home()
    is_rays = home.match("warmroute/ray-home") or home.match("warmroute-*")
    if is_rays and (home / "ray_bootstrap_config.yaml").exists():
        return next((link.readlink().parent for link in home.iterdir() if link.is_symlink()), home)
    return home


def _origins(given: Any) -> list[str]:
    """As a browser sends them. One text may list several, with commas or as vLLM's JSON."""
    origins = []
    texts = given if isinstance(given, list | tuple) else [given]
    listed = ",".join(re.sub(r"(?s)^\[(.*)\]$", r"\1", str(text).strip()) for text in texts)
    for origin in re.findall(r"""[^\s,"']+""", listed):
        origin = origin.lower().rstrip("/")
        if origin != "*" and not _ORIGIN.fullmatch(origin):
            raise SetupError(
                f"allowed_origins must be * or like https://example.com:8443, not {origin!r}"
            )
        origins.append(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return origins


def refuse_unknown(names: Iterable[Any], known: list[str], kind: str = "setting") -> None:
    """Name all that are unknown at once, each with what may have been meant."""

    def with_hint(name: str) -> str:
        if name in _INSTEAD:
            return f"{name} (use {_INSTEAD[name]})"
        return name + "".join(f" (did you mean {n}?)" for n in get_close_matches(name, known, 1))

    if unknown := [with_hint(str(name)) for name in names if name not in known]:
        raise SetupError(f"unknown {kind}{'s' * (len(unknown) > 1)} {', '.join(unknown)}")


def first_problem(invalid: ValidationError, depth: int | None = None) -> str:
    """In one line, after the first `depth` parts of the path to its field."""
    error = invalid.errors()[0]
    path = ".".join(map(str, error["loc"][:depth]))
    problem = " ".join(error["msg"].removeprefix("Value error, ").split())
    return f"{path}: {problem}" if path else problem
