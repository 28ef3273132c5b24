"""`warmroute status`: a running fleet as a table."""

import json
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from replica.errors import SetupError
from serve_app.cli.formats import columns, format_bytes
from serve_app.http.auth import KEY_VARIABLE

_HEADINGS = "REPLICA", "PID", "RUNNING", "WAITING", "BACKLOG", "BLOCKS", "IN USE", "CACHED"
_STORE_HEADINGS = "REPLICA", "BLOCKS READ", "WRITTEN", "ERRORS", "READS AT"


def fetch_fleet(url: str, key: str | None) -> dict[str, Any]:
    return _fetch(url, "/fleet", key, {"model", "replicas"})


def fetch_adapters(url: str, key: str | None) -> dict[str, list[str]]:
    """Their names, by model."""
    adapters = defaultdict(list)
    for card in _fetch(url, "/v1/models", key, {"data"})["data"]:
        if card.get("parent"):
            adapters[card["parent"]].append(card["id"])
    return adapters


def _fetch(url: str, path: str, key: str | None, fields: set[str]) -> dict[str, Any]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(base + path)
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with direct.open(request, timeout=10) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise SetupError(f"{base} wants its API key: set {KEY_VARIABLE}") from None
        if error.code == 403:
            raise SetupError(f"{base} shows its fleet only to the operator's key") from None
        raise SetupError(f"{base}{path} answers {error.code}") from None
    except (OSError, ValueError, HTTPException) as error:
        raise SetupError(f"no fleet answers at {base}: {getattr(error, 'reason', error)}") from None
    if not isinstance(reply, dict) or not fields <= reply.keys():
        raise SetupError(f"{base} is not a warmroute server")
    return reply


def table(fleet: dict[str, Any], adapters: Mapping[str, list[str]] | None = None) -> str:
    return "\n\n".join(
        _model_table(own, fleet["gateway"], (adapters or {}).get(own["model"], []))
        for own in (fleet, *fleet.get("extra_models", ()))
    )


def _model_table(fleet: dict[str, Any], gateway: str, adapters: list[str]) -> str:
    if error := fleet.get("error"):
        return f"{fleet['model']}: cannot start: {error}"
    replicas = fleet["replicas"]
    title = (
        f"{fleet['model']}: {_size(len(replicas), fleet['min_replicas'], fleet['max_replicas'])}, "
        f"{fleet['queued']} waiting to start at gateway {gateway}"
    )
    lines = [title, f"Adapters: {', '.join(adapters)}"] if adapters else [title]
    lines += ["", *columns([[*_HEADINGS, "HARDWARE"], *map(_row, replicas)])]
    if store := fleet.get("store"):  # an older server does not send it
        lines += ["", f"KV store: {describe_store_size(store)}"]
        if rows := [_store_row(r["id"], r["store"]) for r in replicas if r["store"]]:
            lines += ["", *columns([_STORE_HEADINGS, *rows])]
    return "\n".join(lines)


def describe_store_size(store: dict[str, Any]) -> str:
    size, limit = store["size_bytes"], format_bytes(store["max_bytes"])
    return f"up to {limit}" if size is None else f"{format_bytes(size)} of {limit}"


def _size(running: int, minimum: int, maximum: int) -> str:
    replicas = f"{running} replica{'s' * (running != 1)}"
    if minimum < maximum:
        return f"{replicas} (scales from {minimum} to {maximum})"
    return replicas if running == minimum else f"{replicas} ({minimum} wanted)"


def _row(replica: dict[str, Any]) -> list[str]:
    blocks = replica["blocks"]
    return [
        *(str(replica[name]) for name in ("id", "pid", "running", "waiting")),
        f"{replica['backlog_s']:.1f} s",
        str(blocks["total"]),
        *(f"{blocks[state] / blocks['total']:.0%}" for state in ("in_use", "cached")),
        replica["hardware"],
    ]


def _store_row(replica: str, use: dict[str, Any]) -> list[str]:
    speed = "-" if use["read_tokens_per_s"] is None else f"{use['read_tokens_per_s']:,} tokens/s"
    counts = (str(use[name]) for name in ("read_blocks", "written_blocks", "errors"))
    return [replica, *counts, "failing" if use["failing"] else speed]
