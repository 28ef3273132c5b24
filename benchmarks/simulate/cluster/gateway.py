"""warmroute's own router, given only the delayed information that a real gateway has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.simulate.cluster.events import Events
from benchmarks.simulate.cluster.replica import Replica
from replica.protocol.requests import GenerationRequest, HeldRequests
from replica.protocol.sampling_params import SamplingParams
from replica.settings import Settings
from router.view import FleetView

REPORT_S, REPORT_AGE_S = 0.25, 0.25  # a report waits for the controller's next round
_RENEWAL_S = 1.0  # until the lease renewal that carries a SessionEnd, at worst
_ACCEPT_S = 0.15  # until a gateway hears that a request is accepted, at worst


class Gateway:
    def __init__(self, events: Events, settings: Settings) -> None:
        self._events, self._settings = events, settings
        self._held_blocks: dict[str, int] = {}  # by request
        self.view = FleetView(events.clock)

    def report(self, fleet: Sequence[Replica], next_arrival: float) -> None:
        """Deliver the replicas' stats after a delay, unless no request would see them.

        Call it every REPORT_S.
        """
        if next_arrival < self._events.now + REPORT_S + REPORT_AGE_S:
            stats = {replica.name: replica.engine.stats() for replica in fleet}
            self._events.after(REPORT_AGE_S, partial(self.view.update, stats))

    def holds(self, request: GenerationRequest, fleet: Sequence[Replica], waited_s: float) -> bool:
        self.observe_streams(fleet)
        self._held_blocks.pop(request.id, None)
        may_wait = waited_s < self._settings.effective_admission_timeout_s
        if may_wait and self.view.must_hold(request, waited_s):
            self._held_blocks[request.id] = len(request.hashes)
        return request.id in self._held_blocks

    def report_held(self, fleet: Sequence[Replica]) -> None:
        blocks = self._held_blocks.values()
        held = HeldRequests(len(blocks) / len(fleet), sum(blocks) / len(fleet))
        for replica in fleet:
            replica.engine.sessions.set_held("gateway", held)

    def finished(
        self,
        request: GenerationRequest,
        replica: Replica,
        calls_tool: bool,
        replicas: Mapping[str, Replica],
    ) -> None:
        for name, end in self.view.session_ends(request, replica.name, calls_tool):
            self._events.after(_RENEWAL_S, partial(replicas[name].engine.end_session, end))

    def route(
        self, request: GenerationRequest, fleet: Sequence[Replica], prefer: str | None
    ) -> tuple[GenerationRequest, Replica]:
        by_name = {replica.name: replica for replica in fleet}
        if self._settings.enable_peer_copies:
            request = replace(request, holder=self.view.holder(request))
        # A real request's max_tokens would not reveal its output length.
        hidden = replace(request, sampling=SamplingParams())
        ranked = self.view.choose(hidden, {*by_name}, "prefix", prefer)
        return request, by_name[ranked[0]] if ranked else fleet[0]

    def accepted(self, request: GenerationRequest, replica: Replica) -> None:
        def on_accept() -> None:
            self.view.record_acceptance(request.id, replica.name, replica.load())

        self._events.after(_ACCEPT_S, on_accept)

    def watch_queue(
        self,
        request: GenerationRequest,
        replica: Replica,
        resend: Callable[[GenerationRequest, str], None],
    ) -> None:
        """Until the request starts, look for an idle replica to move it to."""
        sent_at = self._events.now

        def check() -> None:
            if replica.engine.has_started(request.id):
                return
            if idle := self.view.idle_replica(request, replica.name, self._events.now - sent_at):
                replica.engine.abort_request(request.id)
                replica.changed()
                resend(request, idle)
            else:
                self._events.after(REPORT_S, check)

        self._events.after(REPORT_S, check)

    def observe_streams(self, fleet: Sequence[Replica]) -> None:
        """Tell the view each replica's load, as every message of a real stream does."""
        for replica in fleet:
            if replica.has_streamed:
                self.view.observe(replica.name, replica.load())
