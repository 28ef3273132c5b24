"""The whole fleet's metrics, in Prometheus's format."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from replica.protocol.stats import EngineStats
from replica.settings import Settings
from router.view import FleetView
from serve_app.http.errors import log_unexpected
from serve_app.observability.aggregator import SampleKey, Samples
from serve_app.observability.aggregator_client import AggregatorClient, AggregatorUnreachable
from serve_app.observability.meters import Meters
from serve_app.observability.store import describe_store, describe_store_use

_REPORT_S = 1.0


@dataclass
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class FleetMetrics:
    def __init__(
        self,
        gateway: str,
        settings: Settings,
        meters: Meters,
        view: FleetView,
        aggregator: AggregatorClient,
    ) -> None:
        self._gateway, self._settings, self._meters, self._view = gateway, settings, meters, view
        self._aggregator, self._reading = aggregator, asyncio.Lock()

    async def keep_reporting(self) -> None:
        while True:
            try:
                await self.report()
            except Exception as error:  # a report is also how a lost aggregator is found again
                log_unexpected(error)
            await asyncio.sleep(_REPORT_S)

    async def report(self) -> None:
        async with self._reading:  # or an older report could follow a newer one
            counters, gauges = await asyncio.to_thread(self._read_meters)
        with suppress(AggregatorUnreachable):
            await self._aggregator.call("report", self._gateway, counters, gauges)

    def _read_meters(self) -> tuple[Samples, Samples]:
        """With many tenants it takes too long for the event loop."""
        counters: Samples = {}
        gauges: Samples = {}
        for family in self._meters.registry.collect():
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    key = SampleKey(family.name, sample.name, tuple(sample.labels.items()))
                    (gauges if family.type == "gauge" else counters)[key] = sample.value
        return counters, gauges

    async def collect(self) -> list[Metric]:
        await self.report()
        # If that fails so does the scrape: this gateway's share alone would look like a reset.
        totals: Samples = await self._aggregator.call("totals")
        return await asyncio.to_thread(self._families, totals)

    def _families(self, totals: Samples) -> list[Metric]:
        families = {
            own.name: Metric(own.name, own.documentation, own.type)
            for own in self._meters.registry.collect()
        }
        for key, value in totals.items():
            families[key.family].add_sample(key.name, dict(key.labels), value)
        fleet = self._settings, self._view.snapshot()
        reported = *_replica_families(*fleet), *_store_families(*fleet)
        return [*families.values(), *reported]


def render_metrics(
    by_model: Mapping[str, list[Metric]],
    failing: Mapping[str, bool] | None,
    tenants_file_refused: bool | None,
) -> bytes:
    """`failing` is None without `extra_models`. With them, each series names its model."""
    merged: dict[str, Metric] = {}
    for model, families in by_model.items():
        for family in families:
            is_shared = family.name == "warmroute_gateways"
            if is_shared and family.name in merged:
                continue
            label = {"model": model} if failing and not is_shared else {}
            own = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            own.samples += (s._replace(labels=label | s.labels) for s in family.samples)
    meaning = "1 while a model cannot start."
    models = GaugeMetricFamily("warmroute_model_failing", meaning, labels=["model"])
    for model, fails in (failing or {}).items():
        models.add_metric([model], fails)
    meaning = "1 while tenants_file has an edit that is not in force."
    tenants = GaugeMetricFamily("warmroute_tenants_file_refused", meaning, tenants_file_refused)
    return generate_latest(
        _Families([*merged.values(), *(f for f in (models, tenants) if f.samples)])
    )


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"warmroute_{name}", meaning, labels=["replica", *labels])


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"warmroute_{name}", meaning, labels=["replica", *labels])


def _replica_families(settings: Settings, replicas: Mapping[str, EngineStats]) -> Iterator[Metric]:
    yield GaugeMetricFamily("warmroute_replicas", "Replicas that take requests.", len(replicas))
    yield GaugeMetricFamily("warmroute_min_replicas", "The setting.", settings.min_replicas)
    yield GaugeMetricFamily(
        "warmroute_max_replicas", "The setting.", settings.effective_max_replicas
    )
    target_s = settings.target_ttft_ms / 1000
    yield GaugeMetricFamily("warmroute_target_ttft_seconds", "The setting.", target_s)

    blocks = _gauge("kv_blocks", "Blocks of the KV cache.", "state")
    sequences = _gauge("sequences", "Sequences that a replica has accepted.", "state")
    backlog = _gauge("prefill_backlog_seconds", "Uncached prefill that waits.")
    evictions = _counter("evictions", "Cached blocks that were given up.")
    preemptions = _counter("preemptions", "Sequences that were paused for lack of blocks.")
    steps = _counter("steps", "Steps that a worker has run.")
    speculated = _counter("speculated_tokens", "Drafted tokens that proved right.")
    host = _gauge("host_blocks", "Blocks of the host tier.", "state")
    brought = _counter("brought_blocks", "Blocks that were copied in, and not computed.", "source")
    sessions = _gauge("live_sessions", "Agents' sessions that wait for a tool's result.")
    session_blocks = _gauge("session_blocks", "Blocks that those sessions need.")
    phases = _counter("step_seconds", "Time in steps.", "phase")
    for name, stats in replicas.items():
        load, counters = stats.load, stats.counters
        blocks.add_metric([name, "in_use"], load.used_blocks)
        blocks.add_metric([name, "cached"], load.cached_blocks)
        blocks.add_metric([name, "free"], load.total_blocks - load.used_blocks - load.cached_blocks)
        sequences.add_metric([name, "running"], load.running)
        sequences.add_metric([name, "waiting"], load.waiting)
        backlog.add_metric([name], load.backlog_s)
        sessions.add_metric([name], load.sessions)
        session_blocks.add_metric([name], load.session_blocks)
        evictions.add_metric([name], counters.evictions)
        preemptions.add_metric([name], counters.preemptions)
        steps.add_metric([name], counters.steps)
        speculated.add_metric([name], counters.accepted_draft_tokens)
        host.add_metric([name, "cached"], load.host_cached_blocks)
        host.add_metric([name, "free"], load.host_blocks - load.host_cached_blocks)
        brought.add_metric([name, "host"], counters.restored_blocks)
        brought.add_metric([name, "peer"], counters.copied_blocks)
        if stats.store:
            brought.add_metric([name, "store"], stats.store.read_blocks)
        for phase in "forward", "logits", "sample":
            phases.add_metric([name, phase], getattr(counters, f"{phase}_s"))
    yield from (blocks, sequences, backlog, evictions, preemptions, steps, speculated, phases)
    yield from (host, brought, sessions, session_blocks)


def _store_families(settings: Settings, replicas: Mapping[str, EngineStats]) -> Iterator[Metric]:
    """They have samples only with `kv_store`."""
    size = GaugeMetricFamily("warmroute_store_bytes", "What the KV store holds.")
    limit = GaugeMetricFamily("warmroute_store_max_bytes", "The setting.")
    if store := describe_store(settings, replicas):
        limit.add_metric([], store["max_bytes"])
        if store["size_bytes"] is not None:
            size.add_metric([], store["size_bytes"])
    written = _counter("store_written_blocks", "Blocks that were written to the KV store.")
    errors = _counter("store_errors", "Failed calls to the KV store, and damaged objects.")
    failing = _gauge("store_failing", "1 while a replica pauses reads of the KV store.")
    speed = _gauge("store_read_tokens_per_second", "The measured speed of reading the KV store.")
    for name, stats in replicas.items():
        if use := describe_store_use(stats.store):
            written.add_metric([name], use["written_blocks"])
            errors.add_metric([name], use["errors"])
            failing.add_metric([name], use["failing"])
            if use["read_tokens_per_s"] is not None:
                speed.add_metric([name], use["read_tokens_per_s"])
    yield from (size, limit, written, errors, failing, speed)
