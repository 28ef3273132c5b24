"""Watches one request's updates for the metrics, the request log and the reason for a miss."""

import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

from replica.protocol.outputs import EngineUpdate
from replica.protocol.requests import GenerationRequest
from replica.text.output_processor import Choice
from router.replica_state import RoutingDecision
from router.view import FleetView
from serve_app.http.errors import log_unexpected
from serve_app.observability.meters import Meters
from serve_app.observability.misses.classifier import Classification, MissClassifier
from serve_app.observability.misses.origins import ChatOrigin, Origin
from serve_app.observability.misses.reasons import MissReason

_P = ParamSpec("_P")
_MAX_RECORDED_CHOICES = 4


def _never_raises(method: Callable[_P, None]) -> Callable[_P, None]:
    """Log a bug in an observer, which must not cost the user an answer."""

    @wraps(method)
    def guarded(*arguments: _P.args, **keywords: _P.kwargs) -> None:
        try:
            method(*arguments, **keywords)
        except Exception as error:
            log_unexpected(error)

    return guarded


class RequestObserver:
    """Its `on_` methods only count, or start a background task. An `index` names a prompt."""

    def __init__(
        self, meters: Meters, classifier: MissClassifier, view: FleetView, tenant: str = ""
    ) -> None:
        self.arrived_at = time.monotonic()
        self.model = ""  # or the adapter
        self.queue_s: float | None = None
        self.first_token_s: float | None = None
        self.resumes = 0
        self.reason: str | None = None
        self._meters, self._classifier, self._view = meters, classifier, view
        self._tenant = meters.of_tenant(tenant) if tenant else None
        self._origins: Sequence[Origin] = ()
        self._requests: dict[int, GenerationRequest] = {}
        self._hits: dict[int, dict[str, int]] = {}  # the tokens that each replica had cached
        self._stored: dict[int, int] = {}  # and those that the KV store had
        self._last_token_at: dict[int, float] = {}
        self._reasons: dict[int, Classification] = {}

    def on_rendered(self, origins: Sequence[Origin], model: str = "") -> None:
        self._origins, self.model = origins, model

    @_never_raises
    def on_send(self, index: int, request: GenerationRequest) -> None:
        if index not in self._requests:  # later, its own attempts would show as hits
            self._requests[index], self._hits[index] = request, self._view.hits(request)
            self._stored[index] = self._view.store_hit(request)

    @_never_raises
    def on_held(self, seconds: float) -> None:
        self._meters.held.inc(seconds)

    @_never_raises
    def on_routed(self, decision: RoutingDecision) -> None:
        self._meters.routed.labels(decision).inc()

    @_never_raises
    def on_resume(self) -> None:
        self.resumes += 1
        self._meters.resumed.inc()

    @_never_raises
    def on_update(self, index: int, update: EngineUpdate, tokens: int, cached_tokens: int) -> None:
        """`tokens` are those of the update that the client will get."""
        now, meters = time.monotonic(), self._meters
        if update.started and self.queue_s is None:
            self.queue_s = now - self.arrived_at
            meters.queue.observe(self.queue_s)
        if not update.outputs:
            return
        meters.generated.inc(tokens)
        if self._tenant:
            self._tenant.generated.inc(tokens)
        if self.first_token_s is None:
            self.first_token_s = now - self.arrived_at
            meters.first_token.observe(self.first_token_s)
        # Tokens travel in batches, so each of a choice's gets its share of the wait.
        steps = -(-tokens // len({output.choice for output in update.outputs}))
        if index not in self._last_token_at:
            self._on_prefilled(index, update, cached_tokens)
            steps -= 1
        if steps > 0:
            meters.inter_token.observe((now - self._last_token_at.get(index, now)) / steps, steps)
        self._last_token_at[index] = now

    @_never_raises
    def on_finished(self, index: int, choices: Sequence[Choice]) -> None:
        # A client does not get a stop string, and so cannot send all of such an answer back.
        if isinstance(self._origins[index], ChatOrigin) and index in self._reasons:
            for choice in choices[:_MAX_RECORDED_CHOICES]:
                if not choice.stop_string:
                    self._classifier.record_answer(
                        self._requests[index], choice.token_ids, self._reasons[index]
                    )

    async def miss_reason(self) -> MissReason:
        """The reply's `cache` field. Of several prompts, it is about the first to miss."""
        reasons = {n: await self._reasons[n].result() for n in sorted(self._reasons)}
        index = next((n for n, reason in reasons.items() if reason["reason"] != "hit"), 0)
        reason = reasons.get(index, {"reason": "new"})  # a bug may have left it unclassified
        self.reason = reason["reason"]
        return reason | ({"prompt": index} if len(self._origins) > 1 else {})

    @_never_raises
    def _on_prefilled(self, index: int, update: EngineUpdate, cached_tokens: int) -> None:
        request, replica = self._requests[index], update.replica
        self._meters.prompt.inc(len(request.prompt))
        self._meters.cached.inc(cached_tokens)
        if self._tenant:
            self._tenant.prompt.inc(len(request.prompt))
            self._tenant.cached.inc(cached_tokens)
        elsewhere = max(
            (hit for name, hit in self._hits[index].items() if name != replica), default=0
        )
        hits = cached_tokens, elsewhere, self._stored[index]
        no_snapshot = max(output.no_snapshot_tokens for output in update.outputs)
        self._reasons[index] = self._classifier.record(
            request, self._origins[index], *hits, self.arrived_at, no_snapshot
        )
