"""Writes the engine's reports for routers, the autoscaler and /metrics."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.backlog import measure_backlog, measure_tenants
from replica.engine.batch import ScheduledSequence
from replica.engine.scheduler import Scheduler
from replica.engine.step_cost import StepCostModel
from replica.kv_cache.connector import KVConnector
from replica.kv_cache.live_sessions import LiveSessions
from replica.kv_cache.store_planner import StorePlanner
from replica.model_config.spec import ModelSpec
from replica.protocol.stats import EngineCounters, EngineLoad, EngineStats
from replica.protocol.steps import WorkerInfo

_FLEET_SUMMARY_BYTES = 1 << 20  # Serve sends every replica's stats whenever one changes


@dataclass(frozen=True)
class Reports:
    _spec: ModelSpec
    _worker: WorkerInfo
    _scheduler: Scheduler
    _kv: KVCacheManager
    _cost: StepCostModel
    _connector: KVConnector
    _sessions: LiveSessions
    _store_planner: StorePlanner | None
    _clock: Callable[[], float]

    def load(
        self,
        version: int,
        in_flight: list[ScheduledSequence],
        agent_turn_blocks: int,
        last_new_prefix_at: float,
    ) -> EngineLoad:
        """`in_flight` are the prefills of the steps in flight."""
        pool, kv, held = self._kv.pool, self._kv, self._sessions.held()
        backlog = measure_backlog(self._scheduler, kv, in_flight, self._cost, self._clock())
        tenants = {}
        if self._spec.settings.tenants_file:
            tenants = measure_tenants(self._scheduler, backlog, self._sessions, kv.block_size)
        window_blocks = pool.shape.groups * pool.shape.blocks  # at the end of each session
        waiting = len(self._scheduler.waiting)
        return EngineLoad(
            version=version,
            running=len(self._scheduler.running),
            waiting=waiting,
            pending_prefill_tokens=backlog.prefill_tokens,
            pending_prefill_work=backlog.prefill_work,
            waiting_blocks=backlog.waiting_tokens // kv.block_size + waiting * kv.state_blocks,
            streams_ahead=backlog.streams_ahead,
            total_blocks=pool.total,
            used_blocks=pool.total - pool.available,
            cached_blocks=pool.cached,
            retained_blocks=pool.retention.num_blocks,
            sessions=len(self._sessions),
            session_blocks=self._sessions.num_blocks + len(self._sessions) * window_blocks,
            agent_turn_blocks=agent_turn_blocks,
            held_requests=held.requests,
            held_blocks=held.blocks,
            host_blocks=pool.host_total,
            host_cached_blocks=pool.on_host,
            prefill_s_per_token=self._cost.prefill_s_per_token,
            copy_s_per_token=self._connector.copy_s_per_token,
            last_new_prefix_at=last_new_prefix_at,
            loaded_adapters=kv.adapters.loaded,
            free_adapter_slots=kv.adapters.num_free,
            tenants=tenants,
        )

    def stats(self, load: EngineLoad, counters: EngineCounters) -> EngineStats:
        spec, pool = self._spec, self._kv.pool
        summary, host_summary, store = b"", b"", None
        if spec.settings.enable_prefix_caching:
            room = _FLEET_SUMMARY_BYTES // spec.settings.effective_max_replicas
            if self._store_planner:
                store = self._store_planner.stats(room // 4)
                room -= len(store.summary)
            on_device, on_host = pool.summaries()
            summary = on_device.encode(room - min(room // 2, on_host.size))
            host_summary = on_host.encode(room - len(summary))
        return EngineStats(
            pid=os.getpid(),
            tokenizer_fingerprint=spec.tokenizer_fingerprint,
            fingerprint=spec.fingerprint,
            arithmetic=self._worker.arithmetic,
            hardware=self._worker.hardware,
            block_size=self._kv.block_size,
            crossover=spec.architecture.attention_crossover,
            load=load,
            counters=counters,
            summary=summary,
            host_summary=host_summary,
            store=store,
            lists_snapshots=pool.lists_snapshots,
            adapters=frozenset(adapter.digest for adapter in spec.adapters),
        )
