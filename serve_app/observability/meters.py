"""The Prometheus metrics that one gateway records. FleetMetrics adds them up over gateways."""

import math
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from router.replica_state import RoutingDecision
from serve_app.observability.misses.reasons import Reason

_WAIT_S = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120
_TOKEN_S = 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10


class BatchHistogram:
    """A histogram that takes many equal values in one call, which the library's cannot."""

    def __init__(self, name: str, meaning: str, buckets: tuple[float, ...]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, (*buckets, math.inf)
        self._counts, self._sum = [0] * len(self._bounds), 0.0

    def observe(self, value: float, times: int) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> list[HistogramMetricFamily]:
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        return [HistogramMetricFamily(self._name, self._meaning, [*buckets], self._sum)]


class TenantMeters(NamedTuple):
    prompt: Counter
    cached: Counter
    generated: Counter


class Meters:
    def __init__(self, routes: list[str]) -> None:
        """`routes` are those that generate. They have their series from the start."""
        self.routes = routes
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="warmroute", registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"warmroute_{name}_seconds", meaning, registry=registry, buckets=buckets
            )

        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.prompt = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.cached = counter("cached_tokens", "Prompt tokens that were reused.")
        self.generated = counter("generated_tokens", "Tokens in answers.")
        self.resumed = counter("resumed_streams", "Answers sent on after their replica failed.")
        self.held = counter("held_seconds", "Time that prompts were held to keep sessions cached.")
        self.routed = counter("routing_decisions", "Why replicas were chosen.", "decision")
        self.reasons = counter("cache_reasons", "Why prompts were or were not reused.", "reason")
        self.tenant_requests = counter(
            "tenant_requests", "Its requests to generate.", "tenant", "status"
        )
        self._tenant_tokens = TenantMeters(
            counter("tenant_prompt_tokens", "Its prompt tokens, cached or not.", "tenant"),
            counter("tenant_cached_tokens", "Its prompt tokens that were reused.", "tenant"),
            counter("tenant_generated_tokens", "Tokens in its answers.", "tenant"),
        )
        self.queue = seconds("queue_time", "From arrival until a replica starts.", _WAIT_S)
        self.first_token = seconds("time_to_first_token", "From arrival to a token.", _WAIT_S)
        self.inter_token = BatchHistogram(
            "warmroute_inter_token_time_seconds", "Between an answer's tokens.", _TOKEN_S
        )
        registry.register(self.inter_token)
        self.queued = Gauge(
            "warmroute_queued_requests", "Requests that wait to start.", registry=registry
        )
        Gauge("warmroute_gateways", "Gateways that report.", registry=registry).set(1)

        # A series that first appears above 0 hides its first events from rate().
        for decision in get_args(RoutingDecision):
            self.routed.labels(decision)
        for reason in get_args(Reason):
            self.reasons.labels(reason)
        for route in routes:
            for status in 200, 429, 500, 503:
                self.requests.labels(route, status)

    def of_tenant(self, name: str) -> TenantMeters:
        for status in 200, 429:
            self.tenant_requests.labels(name, status)
        return TenantMeters(*(family.labels(name) for family in self._tenant_tokens))
