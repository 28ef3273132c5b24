"""One actor holds what the gateways know together, so that any of them can answer for all."""

import time
from collections import Counter, deque
from typing import Any, NamedTuple, TypeAlias

from serve_app.observability.misses.history import History, Recall, Trace
from serve_app.observability.misses.hot_prefixes import Hot, HotPrefixes

NAME = "ledger"
_SILENT_S = 5  # after this, a gateway's gauges no longer count
_FORGET_S = 24 * 3600
_MOMENT_S, _MOMENTS, _HOTTEST = 2, 300, 10
_CHARTED = {
    "warmroute_prompt_tokens_total": "prompt_tokens",
    "warmroute_cached_tokens_total": "cached_tokens",
    "warmroute_time_to_first_token_seconds_sum": "first_token_s",
    "warmroute_time_to_first_token_seconds_count": "requests",
    "warmroute_cache_reasons_total": "",  # named by its label
}

# Values by (family, sample name, labels).
Samples: TypeAlias = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]


class _Report(NamedTuple):
    time: float
    counters: Samples
    gauges: Samples


class MetricsAggregator:
    """Counts outlive their gateway. Reports are cumulative, so a lost one loses nothing."""

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}
        self._retired: Counter[Any] = Counter()
        self._history, self._hot = History(), HotPrefixes()
        self._moments = deque[dict[str, float]](maxlen=_MOMENTS)

    def report(self, gateway: str, counters: Samples, gauges: Samples) -> None:
        now = time.monotonic()
        if gateway not in self._reports:
            for name in [n for n, r in self._reports.items() if now - r.time > _FORGET_S]:
                self._retired.update(self._reports.pop(name).counters)
        self._reports[gateway] = _Report(now, counters, gauges)
        if not self._moments or now - self._moments[-1]["time"] >= _MOMENT_S:
            self._moments.append(self._moment())

    def totals(self) -> Counter[Any]:
        totals, now = self._retired.copy(), time.monotonic()
        for report in self._reports.values():
            totals.update(report.counters)
            if now - report.time < _SILENT_S:
                totals.update(report.gauges)
        return totals

    def recall(self, trace: Trace, age_s: float) -> Recall:
        """What was known of a prompt `age_s` ago."""
        return self._history.recall(trace, time.monotonic() - age_s)

    def remember(self, trace: Trace, age_s: float) -> Recall:
        recall, now = self.recall(trace, age_s), time.monotonic()
        self._history.add(trace, now)
        if trace.reused:
            self._hot.add(trace.keys, trace.reused, now)
        return recall

    def overview(self) -> tuple[list[dict[str, float]], list[Hot]]:
        """The running totals over the last minutes, and the hottest prefixes."""
        return [*self._moments, self._moment()], self._hot.top(_HOTTEST, time.monotonic())

    def _moment(self) -> dict[str, float]:
        charted = {
            _CHARTED[name] or labels[0][1]: value
            for (_, name, labels), value in self.totals().items()
            if name in _CHARTED
        }
        return {"time": time.monotonic(), **charted}
