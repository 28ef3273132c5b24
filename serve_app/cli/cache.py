"""`warmroute cache stats` and `clear`. They open the KV store itself, and need no server."""

import argparse
import json
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from replica.errors import SetupError
from replica.kv_store.admin import StoreSummary, clear_store, summarize_store
from replica.kv_store.backends import StoreError
from replica.kv_store.location import parse_bucket, resolve_location
from serve_app.cli.formats import columns, format_bytes
from serve_app.cli.serve_config import read_settings
from serve_app.config import parse_settings

_HEADINGS = "NAMESPACE", "FORMAT", "OBJECTS", "SIZE", "TOKENS", "LAST WRITTEN"


def run(arguments: argparse.Namespace) -> None:
    location, max_bytes = _find_store(arguments.store, arguments.config)
    if arguments.action == "clear":
        print(_describe_removal(location, _call(clear_store, "clear", location)))
    elif arguments.json:
        summary = _call(summarize_store, "read", location)
        print(json.dumps(_as_json(location, max_bytes, summary), indent=2))
    else:
        print(_table(location, max_bytes, _call(summarize_store, "read", location)))


def _find_store(location: str | None, config: str | None) -> tuple[str, int | None]:
    """The store, and its limit if a config says which server's it is."""
    max_bytes = None
    if location is None:
        if config is None:
            raise SetupError("name the store: a folder, an s3:// URL or --config FILE")
        given = read_settings(config)
        ours = {name: value for name, value in given.items() if name.startswith("kv_store")}
        settings = parse_settings({"model": "unused", **ours})
        if not settings.kv_store:
            raise SetupError(f"{config} does not set kv_store")
        location, max_bytes = settings.kv_store, round(settings.kv_store_gb * 1e9)
    location = resolve_location(location)
    if not parse_bucket(location) and not os.path.isdir(location):
        raise SetupError(f"there is no folder {location!r}")
    return location, max_bytes


def _call(action: Callable[[str], StoreSummary], verb: str, location: str) -> StoreSummary:
    try:
        return action(location)
    except StoreError as error:
        raise SetupError(f"cannot {verb} {location!r}: {error}") from None


def _as_json(location: str, max_bytes: int | None, summary: StoreSummary) -> dict[str, Any]:
    return {
        "store": location,
        "objects": summary.objects,
        "size_bytes": summary.size_bytes,
        "max_bytes": max_bytes,
        "namespaces": [
            namespace._asdict()
            | {"oldest": _utc(namespace.oldest), "newest": _utc(namespace.newest)}
            for namespace in summary.namespaces
        ],
        "leftovers": summary.leftovers,
        "leftover_bytes": summary.leftover_bytes,
        "foreign": summary.foreign,
    }


def _table(location: str, max_bytes: int | None, summary: StoreSummary) -> str:
    size = format_bytes(summary.size_bytes) + (
        f" of {format_bytes(max_bytes)}" if max_bytes else ""
    )
    lines = [f"{location}: {_counted(summary.objects, 'object')}, {size}"]
    rows = [
        [
            namespace.namespace,
            str(namespace.version),
            f"{namespace.objects:,}",
            format_bytes(namespace.size_bytes),
            "-" if namespace.tokens is None else f"{namespace.tokens:,}",
            _utc(namespace.newest),
        ]
        for namespace in summary.namespaces
    ]
    if rows:
        lines += ["", *columns([_HEADINGS, *rows])]
    if summary.leftovers:
        leftovers = _counted(summary.leftovers, "leftover")
        lines.append(
            f"Also {leftovers} of unfinished work, {format_bytes(summary.leftover_bytes)}."
        )
    if summary.foreign:
        lines.append(f"Not counted: {_foreign(summary)}.")
    return "\n".join(lines)


def _describe_removal(location: str, summary: StoreSummary) -> str:
    removed = _counted(summary.objects, "object")
    if summary.leftovers:
        removed += f" and {_counted(summary.leftovers, 'leftover')}"
    kept = f" Left alone: {_foreign(summary)}." if summary.foreign else ""
    return f"Removed {removed}, {format_bytes(summary.size_bytes)}, from {location}.{kept}"


def _foreign(summary: StoreSummary) -> str:
    return f"{_counted(summary.foreign, 'item')} that warmroute did not write"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _utc(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
