"""Holds tenants to `tokens_per_minute` and `max_concurrent`, over all gateways.

The aggregator's ledger decides. Each gateway also keeps one of its own requests alone: that refuses
most of a flood with no call, and stands in while the aggregator is away.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass, field

from replica.protocol.requests import GenerationRequest
from router.view import FleetView
from serve_app.client.request_state import RequestState
from serve_app.http.errors import ApiError
from serve_app.http.rate_headers import rate_limit_headers
from serve_app.observability.aggregator_client import AggregatorClient, AggregatorUnreachable
from serve_app.tenants.ledger import Ledger, Standing, UsageReport
from serve_app.tenants.tenant import Tenant

_REPORT_S = _TIMEOUT_S = 1.0
_TYPICAL_BEAM_TOKENS = 256


@dataclass(eq=False)
class _Charge:
    """What one request costs: its uncached prompt tokens, and those that it has generated."""

    state: RequestState
    estimates: list[int]  # for each prompt, which stand until it has an output
    counted: int = 0

    def take_new(self, has_ended: bool = False) -> int:
        """The change since the last call. A prompt that never started costs nothing."""
        before, self.counted = self.counted, 0
        for index, output in enumerate(self.state.processors):
            if output.num_tokens or output.finished:
                self.counted += (
                    len(output.request.prompt) - output.cached_tokens + output.num_tokens
                )
            elif not has_ended or index in self.state.started:
                self.counted += self.estimates[index]
        return self.counted - before


@dataclass
class _Account:
    tenant: Tenant
    open: dict[RequestState, _Charge] = field(default_factory=dict)
    unreported_tokens: int = 0  # to the aggregator
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # so that reports arrive in order


class TenantLimiter:
    def __init__(self, gateway: str, aggregator: AggregatorClient) -> None:
        self._gateway, self._aggregator, self._own = gateway, aggregator, Ledger()
        self._accounts: dict[str, _Account] = {}
        self._reporting = set[asyncio.Task[Standing]]()

    def check(self, tenant: Tenant) -> None:
        """Refuse at once a tenant that this gateway's requests alone have taken to a limit."""
        if any(tenant.limits) and not (own := self._count(self._account(tenant))).has_room:
            raise _refusal(own)

    @asynccontextmanager
    async def admitted(
        self, tenant: Tenant, state: RequestState, view: FleetView
    ) -> AsyncIterator[dict[str, str]]:
        """Count a request for the length of the block, or refuse it. Give its reply's headers."""
        if not any(tenant.limits):
            yield {}
            return
        account = self._account(tenant)
        try:
            standing = await self._report(account, wants_another=True)
        except asyncio.CancelledError:  # the aggregator may have counted it as open
            self._report_soon(account)
            raise
        if not standing.has_room:
            raise _refusal(standing)
        estimates = [_estimate(output.request, view) for output in state.processors]
        account.open[state] = _Charge(state, estimates)
        used = standing.used_tokens + sum(estimates)
        try:
            yield _headers(Standing(standing.limits, standing.open_requests + 1, used))
        finally:
            self._end(account, state)

    async def finish(self, tenant: Tenant, state: RequestState) -> None:
        """Call it before a reply's end, so that the client's next request finds its place free."""
        if any(tenant.limits) and (reporting := self._end(self._accounts[tenant.name], state)):
            await asyncio.shield(reporting)

    async def run(self) -> None:
        """Charge for answers as they grow, and keep their requests counted as open."""
        while True:
            await asyncio.sleep(_REPORT_S)
            for account in self._accounts.values():
                if account.open and not account.turn.locked():
                    self._report_soon(account)

    def _account(self, tenant: Tenant) -> _Account:
        account = self._accounts.setdefault(tenant.name, _Account(tenant))
        account.tenant = tenant  # its limits may have been edited
        return account

    def _end(self, account: _Account, state: RequestState) -> asyncio.Task[Standing] | None:
        if not (charge := account.open.pop(state, None)):
            return None
        self._count(account, charge.take_new(has_ended=True))
        return self._report_soon(account)

    def _count(self, account: _Account, tokens: int = 0) -> Standing:
        """Add to this gateway's own ledger."""
        tokens = tokens if account.tenant.limits.tokens_per_minute else 0
        account.unreported_tokens += tokens
        return self._own.update(self._usage(account, tokens))

    def _usage(self, account: _Account, tokens: int, wants_another: bool = False) -> UsageReport:
        name, limits = account.tenant.name, account.tenant.limits
        return UsageReport(self._gateway, name, limits, len(account.open), tokens, wants_another)

    def _report_soon(self, account: _Account) -> asyncio.Task[Standing]:
        self._reporting.add(task := asyncio.create_task(self._report(account), context=Context()))
        task.add_done_callback(self._reporting.discard)
        return task

    async def _report(self, account: _Account, wants_another: bool = False) -> Standing:
        async with account.turn:
            standing = self._count(account, sum(c.take_new() for c in account.open.values()))
            # Tokens whose report is lost are forgiven, rather than perhaps charged twice.
            tokens, account.unreported_tokens = account.unreported_tokens, 0
            if self._aggregator.reachable:
                with suppress(AggregatorUnreachable):
                    report = self._usage(account, tokens, wants_another)
                    standing = await self._aggregator.call("charge", report, timeout_s=_TIMEOUT_S)
            return standing


def _estimate(request: GenerationRequest, view: FleetView) -> int:
    """A beam search has no output until its end, so one that is abandoned would be free."""
    sampling = request.sampling
    beams = sampling.use_beam_search * sampling.n * (sampling.max_tokens or _TYPICAL_BEAM_TOKENS)
    return len(request.prompt) - max(view.hits(request).values(), default=0) + beams


def _headers(standing: Standing) -> dict[str, str]:
    headers, (per_minute, concurrent) = dict[str, str](), standing.limits
    if per_minute:
        used = standing.used_tokens
        headers |= rate_limit_headers(
            "tokens", per_minute, per_minute - used, 60 * used / per_minute
        )
    if concurrent:
        remaining = concurrent - standing.open_requests
        headers |= rate_limit_headers("requests", concurrent, remaining, reset_s=1)
    return headers


def _refusal(standing: Standing) -> ApiError:
    limits = standing.limits
    retry_s, reason = 1, f"{limits.max_concurrent} requests at once (max_concurrent)"
    if (per_minute := limits.tokens_per_minute) and not standing.has_tokens:
        retry_s = math.ceil(60 * (standing.used_tokens + 1 - per_minute) / per_minute)
        reason = f"{per_minute} uncached and generated tokens a minute (tokens_per_minute)"
    message = f"Rate limit reached: this key's tenant may have {reason}. Try again in {retry_s}s."
    headers = _headers(standing) | {"retry-after": str(retry_s)}
    return ApiError(429, message, code="rate_limit_exceeded", headers=headers)
