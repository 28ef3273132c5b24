"""`warmroute status`: a running fleet as a table."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from replica.errors import SetupError
from serve_app.cli.formats import columns, format_bytes
from serve_app.http.auth import KEY_VARIABLE

_HEADINGS = "REPLICA", "PID", "RUNNING", "WAITING", "BACKLOG", "BLOCKS", "IN USE", "CACHED"
_STORE_HEADINGS = "REPLICA", "BLOCKS READ", "WRITTEN", "ERRORS", "READS AT"


def fetch_fleet(url: str, key: str | None) -> dict[str, Any]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(f"{base}/fleet")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        with direct.open(request, timeout=10) as response:
            fleet = json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise SetupError(f"{base} wants its API key: set {KEY_VARIABLE}") from None
        if error.code == 403:
            raise SetupError(f"{base} shows its fleet only to the operator's key") from None
        raise SetupError(f"{base}/fleet answers {error.code}") from None
    except (OSError, ValueError, HTTPException) as error:
        raise SetupError(f"no fleet answers at {base}: {getattr(error, 'reason', error)}") from None
    if not isinstance(fleet, dict) or not {"model", "replicas"} <= fleet.keys():
        raise SetupError(f"{base} is not a warmroute server")
    return fleet


def table(fleet: dict[str, Any]) -> str:
    replicas = fleet["replicas"]
    title = (
        f"{fleet['model']}: {_size(len(replicas), fleet['min_replicas'], fleet['max_replicas'])}, "
        f"{fleet['queued']} waiting to start at gateway {fleet['gateway']}"
    )
    lines = [title, "", *columns([[*_HEADINGS, "HARDWARE"], *map(_row, replicas)])]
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
