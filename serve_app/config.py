"""Checks settings that come from a Serve config's `args`, from flags or from a file."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from replica.errors import SetupError
from replica.settings import Settings
from serve_app.yaml_file import parse_yaml

SETTING_NAMES = [setting.name for setting in fields(Settings)]
TENANTS_VARIABLE = "WARMROUTE_TENANTS_FILE"
# These hold for all of a server's models, so an entry of `extra_models` cannot have them.
_SERVER_SETTINGS = (
    *("api_key", "metrics_key", "tenants_file", "allowed_origins", "otlp_traces_endpoint"),
    *("min_gateways", "max_gateways", "shutdown_timeout_s", "extra_models"),
)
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
    if args.get("tenants_file") is None and TENANTS_VARIABLE in os.environ:
        args = {**args, "tenants_file": os.environ[TENANTS_VARIABLE]}
    entries = enumerate(_as_list(args.get("extra_models")), 1)
    settings = _parse({**args, "extra_models": [_extra_model(*entry) for entry in entries]})
    check_distinct([names_of(own) for own in settings_by_model(settings)])
    return settings


def settings_by_model(settings: Settings) -> list[Settings]:
    """The main model's, and then each extra model's."""
    extra = (Settings(**entry) for entry in settings.extra_models)
    return [replace(settings, extra_models=()), *extra]


def names_of(settings: Settings) -> tuple[str, ...]:
    """What requests may call a model and its adapters, as known before any file is read."""
    adapters = (_name_and_path(entry)[0] for entry in settings.lora_modules)
    return *settings.served_model_names, *filter(None, adapters)


def check_distinct(names_by_model: Iterable[Iterable[str]]) -> None:
    """`resolve` checks the names within one model."""
    owners: dict[str, int] = {}
    for number, names in enumerate(names_by_model):
        for name in names:
            if (owner := owners.setdefault(name, number)) != number:
                other = f"number {owner}" if owner else "the main model"
                raise SetupError(
                    f"extra_models, number {number}: {other} has the name {name!r} too. "
                    "Give one another name, in served_model_name or lora_modules"
                )


def _extra_model(number: int, entry: Any) -> dict[str, Any]:
    """An entry's checked values. A text is a model's name, or a mapping in YAML or JSON."""
    where = f"extra_models, number {number}"
    if isinstance(entry, str):
        is_mapping = re.match(r"\s*(\{|\[|[\w-]+:\s)", entry)
        entry = parse_yaml(entry.encode(), where) if is_mapping else {"model": entry}
    try:
        if not isinstance(entry, Mapping):
            raise SetupError("it must be a model's name, or settings like {model: NAME}")
        given = {str(name).replace("-", "_"): value for name, value in entry.items()}
        if misplaced := [name for name in given if name in _SERVER_SETTINGS]:
            raise SetupError(f"set {', '.join(misplaced)} at the top level, for all models")
        settings = _parse(given)
    except SetupError as error:
        raise SetupError(f"{where}: {error}") from None
    return {name: getattr(settings, name) for name in given}


def _parse(args: Mapping[str, Any]) -> Settings:
    refuse_unknown(args, SETTING_NAMES)
    if "lora_modules" in args:
        args = {**args, "lora_modules": _lora_modules(args["lora_modules"])}
    if "allowed_origins" in args:
        args = {**args, "allowed_origins": _origins(args["allowed_origins"] or [])}
    for name in "kv_store", "tenants_file":
        if isinstance(path := args.get(name), str):
            args = {**args, name: _expand_home(path)}
    if isinstance(path := args.get("tenants_file"), str) and path:
        # Its links are kept, since a ConfigMap is updated by changing them.
        args = {**args, "tenants_file": os.path.abspath(path)}
    try:
        return TypeAdapter(Settings).validate_python(dict(args))
    except ValidationError as invalid:
        raise SetupError(first_problem(invalid, depth=1)) from None


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _lora_modules(given: Any) -> list[Any]:
    """A text for each adapter. What is not understood here is left for `resolve` to refuse."""
    entries: list[Any] = []
    for item in _as_list(given):
        if isinstance(item, Mapping) and not {"name", "path"} <= item.keys():
            if not all(isinstance(path, str) for path in item.values()):
                raise SetupError("lora_modules must give each adapter's name a path or a hub name")
            entries += (_lora_entry(str(name), path) for name, path in item.items())
        elif isinstance(item, Mapping):  # as in vLLM's JSON
            entries.append(json.dumps(dict(item), default=str))
        elif isinstance(item, str) and re.fullmatch(r"\s*([^\s={]+=\S+(\s+|$))+", item):
            entries += item.split()
        else:
            entries.append(item)
    for index, (name, path) in enumerate(map(_name_and_path, entries)):
        if name and (expanded := _expand_home(path)) != path:
            entries[index] = _lora_entry(name, expanded)
    return entries


def _lora_entry(name: str, path: str) -> str:
    return json.dumps({"name": name, "path": path}) if "=" in name else f"{name}={path}"


def _name_and_path(entry: Any) -> tuple[str, str]:
    """Of an entry of `lora_modules`. Both are empty if it has no known form."""
    if not isinstance(entry, str):
        return "", ""
    if not entry.lstrip().startswith("{"):
        name, has_name, path = entry.partition("=")
        return name, path if has_name else name
    try:
        content = json.loads(entry)
        return str(content["name"]), str(content["path"])
    except (ValueError, KeyError):
        return "", ""


def _expand_home(path: str) -> str:
    return f"{_user_home()}{path[1:]}" if (path + "/").startswith("~/") else path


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
    texts = _as_list(given)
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
