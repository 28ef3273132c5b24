"""What an engine reports to routers, to the autoscaler and to /metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from replica.protocol.store_stats import StoreStats


class TenantLoad(NamedTuple):
    """One tenant's part of an `EngineLoad`."""

    weight: float
    sequences: int = 0  # running or waiting
    prefill_work: float = 0.0
    blocks: int = 0  # that those and its live sessions need. Shared ones count for each.
    is_waiting: bool = False  # some of its sequences


class EngineLoad(NamedTuple):
    version: int  # rises with every change, so that the newer of two reports is known
    running: int  # sequences
    waiting: int
    pending_prefill_tokens: int  # accepted, and not yet computed
    total_blocks: int
    used_blocks: int
    cached_blocks: int
    prefill_s_per_token: float  # the measured time to prefill one token
    last_new_prefix_at: float  # when it last accepted a prompt that was mostly uncached
    host_blocks: int = 0
    host_cached_blocks: int = 0
    pending_prefill_work: float = 0.0  # the pending tokens, weighted as in `prefill_work`
    waiting_blocks: int = 0  # that the waiting sequences will need
    copy_s_per_token: float = math.inf  # the measured time to copy one token's KV from a peer
    streams_ahead: float = 0.0  # so far ahead of a human reader that a delay would not be felt
    retained_blocks: int = 0  # under a client's cache control: in use or cached, in either tier
    sessions: int = 0  # agents' sessions that wait for a tool's result
    session_blocks: int = 0  # that those need
    agent_turn_blocks: int = 0  # of the prompts of agents' turns that run or wait here
    held_requests: float = 0.0  # its share of those that gateways hold back for lack of room
    held_blocks: float = 0.0
    loaded_adapters: tuple[str, ...] = ()  # their digests
    free_adapter_slots: int = 0  # that no running sequence uses
    tenants: Mapping[str, TenantLoad] = {}  # the largest, by name. Empty without `tenants_file`.

    @property
    def backlog_s(self) -> float:
        """The time to compute the pending prefill."""
        return self.pending_prefill_tokens * self.prefill_s_per_token


@dataclass(slots=True)
class EngineCounters:
    """Totals since the engine started."""

    steps: int = 0
    forward_s: float = 0.0
    logits_s: float = 0.0
    sample_s: float = 0.0
    work_s: float = 0.0  # what its tokens would take at the speed of prefill
    evictions: int = 0
    preemptions: int = 0
    accepted_draft_tokens: int = 0
    restored_blocks: int = 0  # from host memory
    copied_blocks: int = 0  # from peers


class EngineStats(NamedTuple):
    pid: int
    tokenizer_fingerprint: str
    hardware: str
    block_size: int
    load: EngineLoad
    counters: EngineCounters
    # Sorted uint64 `summary_keys` of the blocks that are cached, or that accepted requests will be.
    summary: bytes
    host_summary: bytes = b""  # the same for the blocks in host memory
    fingerprint: str = ""
    crossover: float = math.inf  # see `prefill_work`
    arithmetic: str = ""  # KV blocks are copied only where this and `fingerprint` are both equal
    store: StoreStats | None = None  # None without `kv_store`
    # A hybrid model's summaries list just the blocks that have a snapshot, at any depth.
    lists_snapshots: bool = False
    adapters: frozenset[str] = frozenset()  # the digests of all that it can load
