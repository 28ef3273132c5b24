"""POST /v1/cache/explain: what would become of a request. It changes nothing."""

import asyncio
from contextlib import suppress
from contextvars import Context
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from replica.errors import RequestError
from replica.protocol.requests import GenerationRequest
from replica.settings import Settings
from router.view import FleetView, Prospect
from serve_app.api.replies import Reply
from serve_app.client.peers import RemotePeer
from serve_app.observability.misses.classifier import MissClassifier

_ASKED, _PATIENCE_S = 8, 2.0  # replicas whose exact figures replace their summaries'
_WHY = {
    "prefix": "No replica has more of this prompt.",
    "new": "No replica has this prompt, so it goes by load and free memory.",
    "load": "Another replica has more of this prompt, but waiting there would cost more.",
    "round_robin": "The routing policy is round_robin, and it is this replica's turn.",
    None: "No replica is running, so the request would wait for one.",
}


class Explainer:
    def __init__(
        self,
        settings: Settings,
        view: FleetView,
        engines: DeploymentHandle[Any],
        judge: MissClassifier,
    ) -> None:
        self._settings, self._view, self._judge = settings, view, judge
        self._handle = engines.options(method_name="serve_peer")

    async def explain(self, reply: Reply) -> dict[str, Any]:
        if len(reply.answers) > 1:
            raise RequestError("Only one prompt can be explained at a time.", "prompt")
        request, settings = reply.answers[0].request, self._settings
        prospects, decision = self._view.foresee(
            request, settings.routing_policy, settings.has_peers
        )
        asked = {p.id for p in sorted(prospects, key=lambda p: -p.hit)[:_ASKED] if p.hit}
        rows = await asyncio.gather(
            *(
                asyncio.create_task(self._row(request, p, p.id in asked), context=Context())
                for p in prospects
            )
        )
        chosen: Any = rows[0] if rows else {"id": None, "cached_tokens": 0, "tier": None}
        elsewhere = max((row["cached_tokens"] for row in rows[1:]), default=0)
        cached, tier = chosen["cached_tokens"], chosen["tier"]
        if prospects and prospects[0].copied > cached:
            cached, tier = min(prospects[0].copied, len(request.prompt) - 1), "peer"
        if request.sampling.prompt_logprobs is not None:
            cached, tier = 0, None
        return {
            "prompt_tokens": len(request.prompt),
            "cached_tokens": cached,
            "tier": tier,
            "replica": chosen["id"],
            "decision": decision,
            "why": _WHY[decision],
            "cache": await self._judge.foresee(request, reply.origins[0], cached, elsewhere),
            "replicas": rows,
        }

    async def _row(
        self, request: GenerationRequest, prospect: Prospect, ask: bool
    ) -> dict[str, Any]:
        hit, on_host = prospect.hit, prospect.on_host
        with suppress(RayError, RayServeException, ConnectionError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                if ask:
                    stored = await RemotePeer(self._handle, prospect.id).stored(request.hashes)
                    hit, on_host = (blocks * self._settings.block_size for blocks in stored)
        cached = min(hit, len(request.prompt) - 1)
        return {
            "id": prospect.id,
            "cached_tokens": cached,
            "host_tokens": min(on_host, cached),
            "tier": "host" if on_host else "device" if cached else None,
            "cost_s": round(prospect.cost_s, 4),
        }
