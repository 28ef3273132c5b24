"""Measures the prefill that a new request would wait behind, and the streams it would delay."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.batch import PrefillChunk, ScheduledSequence
from replica.engine.policies.holdings import by_tenant
from replica.engine.scheduler import Scheduler
from replica.engine.sequence import Sequence
from replica.engine.step_cost import StepCostModel
from replica.kv_cache.live_sessions import LiveSessions
from replica.protocol.stats import TenantLoad

_READING_S = 0.05  # a person's time to read a token. A stream that keeps up is not felt to be slow.
_SAFE_LEAD_S = 4.0  # a lead over the reader that outlasts most prefills
_REPORTED_TENANTS = 32


class Backlog(NamedTuple):
    prefill_tokens: int
    prefill_work: float
    waiting_tokens: int  # the part of `prefill_tokens` that has no blocks yet
    streams_ahead: float  # each counts from 0 to 1, by how far it is ahead of its reader
    work_by_tenant: defaultdict[str, float]  # `prefill_work`


def measure_backlog(
    scheduler: Scheduler,
    kv: KVCacheManager,
    in_flight: list[ScheduledSequence],
    cost: StepCostModel,
    now: float,
) -> Backlog:
    chunks = [(s, _waiting_prefill(s, kv)) for s in scheduler.waiting]
    waiting_tokens, streams_ahead = sum([chunk.num_tokens for _, chunk in chunks]), 0.0
    chunks += [(s.sequence, PrefillChunk(s.start, s.end - s.start)) for s in in_flight]
    for sequence in scheduler.running:
        if (own := sequence.allocation) and own.num_scheduled_tokens < own.prefill_end:
            chunks.append((sequence, PrefillChunk(own.num_scheduled_tokens, own.remaining_prefill)))
        elif sequence.first_token_at is not None:
            generated = len(sequence.tokens) - len(sequence.request.prompt)
            lead_s = _READING_S * generated - (now - sequence.first_token_at)
            streams_ahead += 1 - math.exp(-max(0.0, lead_s) / _SAFE_LEAD_S)
    work = defaultdict[str, float](float)
    for sequence, chunk in chunks:
        work[sequence.request.tenant.name] += cost.work(*chunk)
    return Backlog(
        prefill_tokens=sum([chunk.num_tokens for _, chunk in chunks]),
        prefill_work=sum(work.values()),
        waiting_tokens=waiting_tokens,
        streams_ahead=streams_ahead,
        work_by_tenant=work,
    )


def measure_tenants(
    scheduler: Scheduler, backlog: Backlog, sessions: LiveSessions, block_size: int
) -> dict[str, TenantLoad]:
    """The loads of the tenants that have most here. Every update carries them, so they are few."""
    weights, blocks = dict[str, float](), Counter[str]()
    for tenant, session_blocks in sessions.blocks_by_tenant.items():
        weights[tenant.name] = tenant.weight
        blocks[tenant.name] += session_blocks
    groups = by_tenant(scheduler.running)
    for name, queue in scheduler.waiting.by_tenant.items():
        groups[name] += queue
    for name, own in groups.items():
        weights[name] = own[-1].request.tenant.weight
        blocks[name] += sum([len(s.tokens) for s in own]) // block_size + len(own)
    work, waiting = backlog.work_by_tenant, scheduler.waiting.by_tenant
    return {
        name: TenantLoad(weights[name], len(groups[name]), work[name], count, name in waiting)
        for name, count in blocks.most_common(_REPORTED_TENANTS)
    }


def _waiting_prefill(sequence: Sequence, kv: KVCacheManager) -> PrefillChunk:
    """Measured anew each time, since the blocks that it would reuse may be evicted as it waits."""
    blocks, expected = kv.match(sequence), sequence.expected_hit
    if blocks >= expected.cached:
        blocks = max(blocks, expected.blocks)
    start = sequence.first_position(blocks * kv.block_size)
    return PrefillChunk(start, len(sequence.tokens) - start)
