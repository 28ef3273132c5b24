"""The fleet as /fleet and the dashboard show it."""

import base64
import hashlib
from bisect import bisect_left
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from starlette.responses import HTMLResponse

from replica.model_config.spec import ModelSpec
from replica.protocol.block_hashes import summary_key
from replica.protocol.stats import EngineStats
from serve_app.observability.aggregator import Overview
from serve_app.observability.misses.hot_prefixes import HotPrefix
from serve_app.observability.store import describe_store, describe_store_use

_INLINED = {
    "style": ["style.css"],
    "script": ["common.js", "figures.js", "divergence.js", "chat.js"],
}


def _build_page() -> tuple[str, str]:
    """The page as one document, and a policy that lets only its own script and style run."""
    folder = files(__package__) / "page"
    html = (folder / "index.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, names in _INLINED.items():
        text = "\n".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy


_PAGE, _POLICY = _build_page()


def page() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _POLICY})


def describe_fleet(spec: ModelSpec, replicas: Mapping[str, EngineStats]) -> dict[str, Any]:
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
            "retained_blocks": stats.load.retained_blocks,
            "sessions": {"live": stats.load.sessions, "blocks": stats.load.session_blocks},
            "host_blocks": {
                "total": stats.load.host_blocks,
                "cached": stats.load.host_cached_blocks,
            },
            "store": describe_store_use(stats.store),
        }
        for name, stats in replicas.items()
    ]
    return {
        "model": spec.name,
        "min_replicas": spec.settings.min_replicas,
        "max_replicas": spec.settings.effective_max_replicas,
        "replicas": rows,
        "store": describe_store(spec.settings, replicas),
    }


def page_data(
    spec: ModelSpec, replicas: Mapping[str, EngineStats], overview: Overview
) -> dict[str, Any]:
    size = spec.settings.block_size
    prefixes = [_describe_prefix(hot, size, replicas) for hot in overview.hot_prefixes]
    charts = {"block_size": size, "moments": overview.snapshots, "prefixes": prefixes}
    return describe_fleet(spec, replicas) | charts


def _describe_prefix(
    hot: HotPrefix, block_size: int, replicas: Mapping[str, EngineStats]
) -> dict[str, Any]:
    key, run_key = summary_key(hot.summary_hash), summary_key(hot.run_hash)
    if any(stats.lists_snapshots for stats in replicas.values()):
        key = run_key = summary_key(hot.key)
    tiers = {
        name: tier
        for name, stats in replicas.items()
        for tier, summary in (("host", stats.host_summary), ("device", stats.summary))
        if _summary_has(summary, key)
    }
    return {
        "hash": hot.key[:4].hex(),
        "tokens": hot.blocks * block_size,
        "uses": round(hot.uses, 1),
        "replicas": tiers,
        **({"owner": hot.group} if hot.group else {}),
        "stored": any(
            s.store and _summary_has(s.store.summary, run_key) for s in replicas.values()
        ),
    }


def _summary_has(summary: bytes, key: int) -> bool:
    keys = memoryview(summary).cast("Q")
    return (at := bisect_left(keys, key)) < len(keys) and keys[at] == key
