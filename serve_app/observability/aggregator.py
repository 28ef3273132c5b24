"""What the gateways know together, so that any of them can answer for the whole fleet."""

import time
from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple, TypeAlias

from serve_app.observability.misses.history import History, HistoryMatch, PromptDigest
from serve_app.observability.misses.hot_prefixes import HotPrefix, HotPrefixes
from serve_app.replay.store import Turns, TurnStore
from serve_app.tenants.ledger import SILENT_S, Ledger, Standing, UsageReport
from serve_app.tenants.tenant import Tenant

_FORGET_S = 24 * 3600
_SNAPSHOT_PERIOD_S, _MAX_SNAPSHOTS = 2, 300  # of the totals, for the live page's charts
_HOT_PREFIXES = 10
_CHARTED = {
    "warmroute_prompt_tokens_total": "prompt_tokens",
    "warmroute_cached_tokens_total": "cached_tokens",
    "warmroute_time_to_first_token_seconds_sum": "first_token_s",
    "warmroute_time_to_first_token_seconds_count": "requests",
    "warmroute_cache_reasons_total": "",  # named by its label
}
_TENANT_USAGE = {
    "warmroute_tenant_prompt_tokens_total": "prompt_tokens",
    "warmroute_tenant_cached_tokens_total": "cached_tokens",
    "warmroute_tenant_generated_tokens_total": "generated_tokens",
    "warmroute_tenant_requests_total": "requests",
}


class SampleKey(NamedTuple):
    family: str
    name: str
    labels: tuple[tuple[str, str], ...]


Samples: TypeAlias = dict[SampleKey, float]


class Overview(NamedTuple):
    snapshots: list[dict[str, float]]  # running totals, over the last minutes
    hot_prefixes: list[HotPrefix]
    tenants: dict[str, Counter[str]]  # each one's usage so far


class _Report(NamedTuple):
    time: float
    counters: Samples
    gauges: Samples


class MetricsAggregator:
    """Sums the gateways' metrics for one model, and keeps its history of prompts and its turns
    to replay. The main model's also counts tenants' use of their limits.

    Counts outlive their gateway. Reports are cumulative, so a lost one loses nothing.
    """

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}
        self._retired: Counter[Any] = Counter()
        self._history, self._hot, self._turns = History(), HotPrefixes(), TurnStore()
        self._snapshots = deque[dict[str, float]](maxlen=_MAX_SNAPSHOTS)
        self._ledger = Ledger()
        self._tenants: dict[bytes, Tenant] | None = None

    def report(self, gateway: str, counters: Samples, gauges: Samples) -> None:
        now = time.monotonic()
        if gateway not in self._reports:
            for name in [n for n, r in self._reports.items() if now - r.time > _FORGET_S]:
                self._retired.update(self._reports.pop(name).counters)
        self._reports[gateway] = _Report(now, counters, gauges)
        if not self._snapshots or now - self._snapshots[-1]["time"] >= _SNAPSHOT_PERIOD_S:
            self._snapshots.append(self._snapshot())

    def totals(self) -> Counter[Any]:
        totals, now = self._retired.copy(), time.monotonic()
        for report in self._reports.values():
            totals.update(report.counters)
            if now - report.time < SILENT_S:
                totals.update(report.gauges)
        return totals

    def recall(self, digest: PromptDigest, age_s: float) -> HistoryMatch:
        """What the history had of a prompt `age_s` ago, when its request arrived."""
        return self._history.recall(digest, time.monotonic() - age_s)

    def remember(self, digest: PromptDigest, age_s: float) -> HistoryMatch:
        """As `recall`, and add the prompt to the history."""
        recall, now = self.recall(digest, age_s), time.monotonic()
        self._history.add(digest, now)
        if digest.reused:
            self._hot.add(digest.keys, digest.reused, now, digest.group)
        return recall

    def remember_answer(self, digest: PromptDigest, age_s: float) -> None:
        self._history.add(digest, time.monotonic() - age_s)

    def find_turns(self, keys: list[bytes]) -> Turns:
        return self._turns.get(keys)

    def add_turns(self, turns: Turns, in_use: list[bytes]) -> None:
        self._turns.get(in_use)
        self._turns.put(turns)

    def charge(self, report: UsageReport) -> Standing:
        return self._ledger.update(report)

    def share_tenants(self, tenants: dict[bytes, Tenant] | None) -> dict[bytes, Tenant] | None:
        """Keep what a gateway has just loaded, if anything. Return the latest."""
        self._tenants = self._tenants if tenants is None else tenants
        return self._tenants

    def overview(self) -> Overview:
        hot_prefixes = self._hot.top(_HOT_PREFIXES, time.monotonic())
        return Overview([*self._snapshots, self._snapshot()], hot_prefixes, self._tenant_usage())

    def _tenant_usage(self) -> dict[str, Counter[str]]:
        usage = defaultdict[str, Counter[str]](Counter)
        for key, value in self.totals().items():
            if key.name in _TENANT_USAGE:
                labels = dict(key.labels)
                usage[labels["tenant"]][_TENANT_USAGE[key.name]] += int(value)
                usage[labels["tenant"]]["refused"] += int(value) * (labels.get("status") == "429")
        return dict(usage)

    def _snapshot(self) -> dict[str, float]:
        charted = {
            _CHARTED[key.name] or dict(key.labels)["reason"]: value
            for key, value in self.totals().items()
            if key.name in _CHARTED
        }
        return {"time": time.monotonic(), **charted}


class ModelAggregators:
    """A fleet's one actor, with an aggregator for each model."""

    def __init__(self) -> None:
        self._by_model = defaultdict[str, MetricsAggregator](MetricsAggregator)

    def call(self, model: str, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._by_model[model], method)(*arguments)
