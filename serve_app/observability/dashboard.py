"""The fleet as /fleet and the dashboard show it."""

import base64
import hashlib
import re
from bisect import bisect_left
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from starlette.responses import HTMLResponse

from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import summary_key
from replica.protocol.stats import EngineStats
from serve_app.observability.misses.hot_prefixes import Hot

_PAGE = files(__package__).joinpath("dashboard.html").read_text("utf-8")


def page() -> HTMLResponse:
    """Its policy lets only its own script and style run, and lets it reach only this server."""
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", _PAGE, re.S):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return HTMLResponse(_PAGE, headers={"content-security-policy": policy})


def describe(spec: ModelSpec, replicas: Mapping[str, EngineStats]) -> dict[str, Any]:
    rows = [
        {
            "id": name,
            "pid": stats.pid,
            "hardware": stats.hardware,
            "running": stats.load.running,
            "waiting": stats.load.waiting,
            "backlog_s": round(stats.load.backlog_s, 3),
            "blocks": {
                "total": stats.load.total_blocks,
                "in_use": stats.load.used_blocks,
                "cached": stats.load.cached_blocks,
            },
            "host_blocks": {
                "total": stats.load.host_blocks,
                "cached": stats.load.host_cached_blocks,
            },
        }
        for name, stats in replicas.items()
    ]
    least, most = spec.settings.min_replicas, spec.settings.effective_max_replicas
    return {"model": spec.name, "min_replicas": least, "max_replicas": most, "replicas": rows}


def describe_prefix(
    hot: Hot, block_size: int, replicas: Mapping[str, EngineStats]
) -> dict[str, Any]:
    key = summary_key(hot.landmark)
    tiers = {
        name: tier
        for name, stats in replicas.items()
        for tier, summary in (("host", stats.host_summary), ("device", stats.summary))
        if _lists(summary, key)
    }
    return {
        "hash": hot.key[:4].hex(),
        "tokens": hot.blocks * block_size,
        "uses": round(hot.uses, 1),
        "replicas": tiers,
    }


def _lists(summary: bytes, key: int) -> bool:
    keys = memoryview(summary).cast("Q")
    return (at := bisect_left(keys, key)) < len(keys) and keys[at] == key
