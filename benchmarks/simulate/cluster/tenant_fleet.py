"""A simulated fleet with several gateways, each with the real admission, and tenants' clients."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from random import Random
from typing import NamedTuple

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.gateway import REPORT_AGE_S, REPORT_S, Gateway
from benchmarks.simulate.cluster.replica import Replica
from benchmarks.simulate.cluster.store import Store
from benchmarks.simulate.replay import Setup, request_of, spec_of
from benchmarks.simulate.traces import BLOCK, Arrival
from replica.engine.policies.service import OUTPUT_COST
from replica.kv_cache.connector import PeerCopy
from replica.protocol.outputs import EngineOutput
from replica.protocol.requests import NO_TENANT, GenerationRequest, TenantShare
from router.admission import HOLD_POLL_S
from serve_app.http.admission import AdmissionController
from serve_app.http.errors import ApiError

_TURNAROUND_S = 2e-3  # the host's time between two steps that do not overlap, as measured by `host`
_LOAD_AGE_S = 0.14  # about the time between the rounds of a few hundred streams


class Shape(NamedTuple):
    """A tenant's requests, in tokens. Each of the last two varies by half, either way."""

    shared: int  # whole blocks, the same in all
    own: int
    output: int


class Traffic(NamedTuple):
    tenant: TenantShare
    shape: Shape
    clients: int = 0  # each sends one request after another, and obeys Retry-After
    rate: float = 0.0  # Poisson arrivals in a second, which do not retry
    home: int | None = None  # the replica that has its prefix at the start


@dataclass
class Outcome:
    """One tenant's, after the warm-up."""

    counts: Counter[str] = field(default_factory=Counter)
    first_token_s: list[float] = field(default_factory=list)

    @property
    def service(self) -> int:
        return self.counts["prefilled"] + OUTPUT_COST * self.counts["generated"]


@dataclass
class _Call:
    traffic: Traffic
    prompt_tokens: int
    sent_at: float
    queued: ExitStack | None  # None after its first token
    on_end: Callable[[float], object]  # it gets the seconds to wait


class TenantFleet:
    """Without `has_tenants`, it has no `tenants_file` and cannot tell whose a request is."""

    def __init__(self, setup: Setup, gateways: int, has_tenants: bool, seed: int = 0) -> None:
        chosen = {"tenants_file": "simulated" if has_tenants else None, "speculative_tokens": 0}
        spec = spec_of(replace(setup, settings=setup.settings | chosen))
        self._events, self._rng, self._has_tenants = Events(), Random(seed), has_tenants
        link = setup.hardware, self._events, self._on_output, Store(0), _TURNAROUND_S, _LOAD_AGE_S
        self.replicas = [Replica(str(n), spec, *link) for n in range(setup.replicas)]
        self._gateways = [
            (gateway, AdmissionController(spec.settings, gateway.view, self._events.clock))
            for gateway in (Gateway(self._events, spec.settings) for _ in range(gateways))
        ]
        self._calls: dict[str, _Call] = {}
        self._numbers, self._blocks = count(), count()
        self._prefixes = defaultdict[str, list[int]](list)
        self._outcomes = defaultdict[str, Outcome](Outcome)
        self.mean_step_s = 0.0

    def run(self, traffic: list[Traffic], warm_up_s: float, seconds: float) -> dict[str, Outcome]:
        for own in traffic:
            self._prefixes[own.tenant.name] = self._new_blocks(own.shape.shared)
            if own.home is not None:
                request = self._request(own)
                self._calls[request.id] = _Call(own, 0, 0.0, None, lambda _: None)
                self.replicas[own.home].engine.add_request(request)
                self.replicas[own.home].changed()
        self._report()
        for own in traffic:
            for _ in range(own.clients):
                self._events.after(1 + self._rng.random(), partial(self._loop, own))
            if own.rate:
                self._events.after(1, partial(self._arrivals, own))
        self._events.run_until(warm_up_s)
        self._outcomes.clear()
        before = [*self._step_totals()]
        self._events.run_until(warm_up_s + seconds)
        steps, step_s = (b - a for a, b in zip(before, self._step_totals(), strict=True))
        self.mean_step_s = step_s / max(1, steps)
        return self._outcomes

    def _step_totals(self) -> Iterator[float]:
        counters = [replica.engine.counters() for replica in self.replicas]
        yield sum(own.steps for own in counters)
        yield sum(own.forward_s for own in counters)

    def _report(self) -> None:
        stats = {replica.name: replica.engine.stats() for replica in self.replicas}
        for gateway, _ in self._gateways:
            self._events.after(REPORT_AGE_S, partial(gateway.view.update, stats))
        self._events.after(REPORT_S, self._report)

    def _loop(self, traffic: Traffic) -> None:
        self._arrive(traffic, partial(self._events.after, action=partial(self._loop, traffic)))

    def _arrivals(self, traffic: Traffic) -> None:
        self._arrive(traffic, lambda _: None)
        self._events.after(self._rng.expovariate(traffic.rate), partial(self._arrivals, traffic))

    def _arrive(self, traffic: Traffic, on_end: Callable[[float], object]) -> None:
        (gateway, admission), queued = self._rng.choice(self._gateways), ExitStack()
        counts = self._outcomes[traffic.tenant.name].counts
        counts["sent"] += 1
        try:
            queued.enter_context(admission.queued(self._share(traffic)))
        except ApiError as refusal:
            counts["refused"] += 1
            on_end(float((refusal.headers or {})["retry-after"]))
            return
        request = self._request(traffic)
        call = _Call(traffic, len(request.prompt), self._events.now, queued, on_end)
        self._calls[request.id] = call
        self._admit(gateway, request)

    def _admit(self, gateway: Gateway, request: GenerationRequest) -> None:
        if gateway.holds(
            request, self.replicas, self._events.now - self._calls[request.id].sent_at
        ):
            self._events.after(HOLD_POLL_S, partial(self._admit, gateway, request))
        else:
            self._send(gateway, request)

    def _send(
        self, gateway: Gateway, request: GenerationRequest, prefer: str | None = None
    ) -> None:
        request, replica = gateway.route(request, self.replicas, prefer)
        gateway.accepted(request, replica)
        gateway.watch_queue(request, replica, partial(self._send, gateway))
        if isinstance(copy := replica.engine.add_request(request), PeerCopy):
            replica.start_copy(copy, self.replicas[int(copy.replica)])
        replica.changed()

    def _on_output(self, output: EngineOutput) -> None:
        call = self._calls[output.request_id]
        outcome = self._outcomes[call.traffic.tenant.name]
        outcome.counts["generated"] += len(output.tokens)
        if call.queued:
            call.queued.close()
            call.queued = None
            outcome.first_token_s.append(self._events.now - call.sent_at)
            outcome.counts["prefilled"] += call.prompt_tokens - output.cached_tokens
        if output.finish:
            outcome.counts["finished"] += 1
            self._calls.pop(output.request_id).on_end(0.0)

    def _share(self, traffic: Traffic) -> TenantShare:
        return traffic.tenant if self._has_tenants else NO_TENANT

    def _new_blocks(self, tokens: int) -> list[int]:
        return [next(self._blocks) for _ in range(tokens // BLOCK)]

    def _request(self, traffic: Traffic) -> GenerationRequest:
        shared, *varied = traffic.shape
        own, output = (max(1, round(n * self._rng.uniform(0.5, 1.5))) for n in varied)
        blocks = self._prefixes[traffic.tenant.name] + self._new_blocks(own)
        request = request_of(next(self._numbers), Arrival(0, shared + own, output, blocks))
        return replace(request, tenant=self._share(traffic))
