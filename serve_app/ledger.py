"""One actor sums the gateways' meters, so that any gateway can answer a scrape for all."""

import time
from collections import Counter
from typing import NamedTuple, TypeAlias

NAME = "ledger"
_SILENT_S = 5  # after this, a gateway's gauges no longer count
_FORGET_S = 24 * 3600

# Values by (family, sample name, labels).
Samples: TypeAlias = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]


class _Report(NamedTuple):
    time: float
    counters: Samples
    gauges: Samples


class Ledger:
    """Counts outlive their gateway. Reports are cumulative, so a lost one loses nothing."""

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}
        self._retired: Counter[object] = Counter()

    def report(self, gateway: str, counters: Samples, gauges: Samples) -> None:
        now = time.monotonic()
        if gateway not in self._reports:
            for name in [n for n, r in self._reports.items() if now - r.time > _FORGET_S]:
                self._retired.update(self._reports.pop(name).counters)
        self._reports[gateway] = _Report(now, counters, gauges)

    def totals(self) -> Counter[object]:
        totals, now = self._retired.copy(), time.monotonic()
        for report in self._reports.values():
            totals.update(report.counters)
            if now - report.time < _SILENT_S:
                totals.update(report.gauges)
        return totals
