"""POST /v1/cache/explain: where a request would go and what it would reuse. It changes nothing."""

import asyncio
import math
from collections.abc import Awaitable, Mapping
from contextvars import Context
from dataclasses import replace
from typing import Any, TypeVar

from replica.errors import RequestError
from replica.protocol.costs import prefill_work
from replica.protocol.requests import GenerationRequest, TenantShare
from replica.protocol.stats import EngineStats
from replica.settings import Settings
from router.view import ReplicaEstimate
from serve_app.api.bodies import GenerationBody
from serve_app.api.cache_hints import with_session
from serve_app.api.messages.detection import is_messages_body
from serve_app.api.messages.request import CountTokensBody
from serve_app.api.registry import CHAT, COMPLETIONS, RESPONSES
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.client.engine_client import EngineClient, EngineLostError
from serve_app.http.errors import log_unexpected
from serve_app.observability.misses.classifier import MissClassifier

_T = TypeVar("_T")
_MAX_ASKED = 8  # replicas that are asked for exact figures, in place of their summaries'
_TIMEOUT_S = 2.0
_WHY = {
    "prefix": "No replica has more of this prompt.",
    "new": "No replica has this prompt, so it goes by load and free memory.",
    "load": "Another replica has more of this prompt, but waiting there would cost more.",
    "round_robin": "The routing policy is round_robin, and it is this replica's turn.",
    None: "No replica is running, so the request would wait for one.",
}


def render_any(
    headers: Mapping[str, str], tenant: TenantShare, renderer: Renderer, content: dict[str, Any]
) -> RenderedPrompt:
    """Render the body of whichever API it is for."""
    body_type: type[GenerationBody]
    if content.get("messages") is not None:
        body_type = CountTokensBody if is_messages_body(content, headers) else CHAT.body
    else:
        body_type = COMPLETIONS.body if content.get("input") is None else RESPONSES.body
    prompt, *others = body_type.parse(content).render(renderer)
    if others:
        raise RequestError("Only one prompt can be explained at a time.", "prompt")
    request = replace(prompt.request, tenant=tenant)
    return replace(prompt, request=with_session(request, headers, content))


class Explainer:
    def __init__(
        self, settings: Settings, client: EngineClient, classifier: MissClassifier
    ) -> None:
        self._settings, self._client, self._classifier = settings, client, classifier

    async def explain(self, prompt: RenderedPrompt) -> dict[str, Any]:
        request, settings = prompt.request, self._settings
        view, size = self._client.view, settings.block_size
        if is_hybrid := any(stats.lists_snapshots for stats in view.snapshot().values()):
            # It cannot resume at a prompt's very end.
            request = replace(request, hashes=request.hashes[: (len(request.prompt) - 1) // size])
        ranked, decision = view.dry_run(request, settings.routing_policy, settings.has_peers)
        asked = {r.id for r in sorted(ranked, key=lambda r: -r.hit)[:_MAX_ASKED] if r.hit}
        asked.update(r.id for r in ranked[:1] if is_hybrid)  # which may lack only a snapshot
        # Empty contexts, for the reason that Dispatcher.dispatch gives.
        in_store = asyncio.create_task(self._store_tokens(request, ranked), context=Context())
        answers = await asyncio.gather(
            *(
                asyncio.create_task(self._row(request, r, r.id in asked), context=Context())
                for r in ranked
            )
        )
        rows, present = [row for row, _ in answers], answers[0][1] if answers else 0
        chosen: Any = rows[0] if rows else {"id": None, "cached_tokens": 0, "tier": None}
        elsewhere = max((row["cached_tokens"] for row in rows[1:]), default=0)
        cached, tier = chosen["cached_tokens"], chosen["tier"]
        stored, stats = await in_store, self._client.view.snapshot().get(chosen["id"])
        if ranked and ranked[0].copied > cached:
            cached, tier = min(ranked[0].copied, len(request.prompt) - 1), "peer"
        elif stats and _would_read(stats, cached, stored):
            cached, tier = stored, "store"
        if request.sampling.prompt_logprobs is not None:
            cached, tier = 0, None
        hits = cached, elsewhere, stored, max(0, present - cached)
        reason = await self._classifier.predict(prompt.request, prompt.origin, *hits)
        return {
            "prompt_tokens": len(request.prompt),
            "cached_tokens": cached,
            "tier": tier,
            "store_tokens": stored,
            "replica": chosen["id"],
            "decision": decision,
            "why": _WHY[decision],
            "cache": reason,
            "replicas": rows,
        }

    async def _store_tokens(self, request: GenerationRequest, ranked: list[ReplicaEstimate]) -> int:
        """What the KV store has, as the chosen replica finds it, or else by the summaries."""
        view = self._client.view
        tokens, stats = view.store_hit(request), ranked and view.snapshot().get(ranked[0].id)
        if stats and stats.store and stats.store.read_s_per_token < math.inf:
            blocks = await _ask(self._client.count_in_store(ranked[0].id, request.hashes))
            tokens = tokens if blocks is None else blocks * self._settings.block_size
        return min(tokens, len(request.prompt) - 1)

    async def _row(
        self, request: GenerationRequest, replica: ReplicaEstimate, ask: bool
    ) -> tuple[dict[str, Any], int]:
        """And how far the replica has the prompt's blocks, if it lacks a snapshot there, or 0."""
        hit, on_host, no_snapshot = replica.hit, replica.on_host, 0
        if ask and (counts := await _ask(self._client.count_cached(replica.id, request.hashes))):
            hit, on_host, no_snapshot = (blocks * self._settings.block_size for blocks in counts)
        cached = min(hit, len(request.prompt) - 1)
        row = {
            "id": replica.id,
            "cached_tokens": cached,
            "host_tokens": min(on_host, cached),
            "tier": "host" if on_host else "device" if cached else None,
            "cost_s": round(replica.cost_s, 4),
        }
        return row, no_snapshot and cached + no_snapshot


async def _ask(call: Awaitable[_T]) -> _T | None:
    """A replica's answer, or None, for which its summary's figures will do."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await call
    except (EngineLostError, TimeoutError):
        pass
    except Exception as error:
        log_unexpected(error)
    return None


def _would_read(stats: EngineStats, cached: int, stored: int) -> bool:
    """By the exact counts. The router's estimate misses what was stored since the last listing."""
    if stats.store is None or stored <= cached:
        return False
    read_s = stats.store.read_delay_s + (stored - cached) * stats.store.read_s_per_token
    return read_s < prefill_work(cached, stored, stats.crossover) * stats.load.prefill_s_per_token
