"""warmroute's own router, given only the delayed information that a real gateway has."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.replica import Replica
from replica.protocol.requests import GenerationRequest
from replica.protocol.sampling_params import SamplingParams
from router.view import FleetView

REPORT_S, _REPORT_AGE_S = 0.25, 0.25  # a report waits for the controller's next round
_ACCEPT_S = 0.15  # until a gateway hears that a request is accepted, at worst


class Gateway:
    def __init__(self, events: Events, peer_copies: bool) -> None:
        self._events, self._peer_copies = events, peer_copies
        self.view = FleetView(events.clock)

    def report(self, fleet: Sequence[Replica], next_arrival: float) -> None:
        """Deliver the replicas' stats after a delay, unless no request would see them.

        Call it every REPORT_S.
        """
        if next_arrival < self._events.now + REPORT_S + _REPORT_AGE_S:
            stats = {replica.name: replica.engine.stats() for replica in fleet}
            self._events.after(_REPORT_AGE_S, partial(self.view.update, stats))

    def route(
        self, request: GenerationRequest, fleet: Sequence[Replica]
    ) -> tuple[GenerationRequest, Replica]:
        by_name = {replica.name: replica for replica in fleet}
        if self._peer_copies:
            request = replace(request, holder=self.view.holder(request))
        # A real request's max_tokens would not reveal its output length.
        ranked = self.view.choose(replace(request, sampling=SamplingParams()), {*by_name}, "prefix")
        return request, by_name[ranked[0]] if ranked else fleet[0]

    def accepted(self, request: GenerationRequest, replica: Replica) -> None:
        def on_accept() -> None:
            self.view.record_acceptance(request.id, replica.name, replica.engine.load())

        self._events.after(_ACCEPT_S, on_accept)

    def observe_streams(self, fleet: Sequence[Replica]) -> None:
        """Tell the view each replica's load, as every message of a real stream does."""
        for replica in fleet:
            if replica.streamed_load:
                self.view.observe(replica.name, replica.streamed_load)
