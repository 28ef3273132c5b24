"""The KV store's figures, as /fleet and /metrics give them. Its address is never among them."""

import math
from collections.abc import Mapping
from typing import Any

from replica.protocol.stats import EngineStats
from replica.protocol.store_stats import StoreStats
from replica.settings import Settings


def describe_store(
    settings: Settings, replicas: Mapping[str, EngineStats]
) -> dict[str, Any] | None:
    """Replicas share one store, so its size is the most that any knows of, and not their sum."""
    if not settings.kv_store:
        return None
    sizes = (stats.store.size_bytes for stats in replicas.values() if stats.store)
    return {"size_bytes": max(sizes, default=None), "max_bytes": round(settings.kv_store_gb * 1e9)}


def describe_store_use(store: StoreStats | None) -> dict[str, Any] | None:
    """One replica's use of the store."""
    if store is None:
        return None
    seconds = store.read_s_per_token
    measured = store.read_blocks and 0 < seconds < math.inf
    return {
        "read_blocks": store.read_blocks,
        "written_blocks": store.written_blocks,
        "errors": store.errors,
        "failing": seconds == math.inf,
        "read_tokens_per_s": round(1 / seconds) if measured else None,
    }
