"""Measures the prefill that a new request would wait behind, and the streams it would delay."""

import math
from typing import NamedTuple

from replica.engine.allocation.kv_cache_manager import KVCacheManager
from replica.engine.batch import PrefillChunk
from replica.engine.scheduler import Scheduler
from replica.engine.sequence import Sequence
from replica.engine.step_cost import StepCostModel

_READING_S = 0.05  # a person's time to read a token. A stream that keeps up is not felt to be slow.
_SAFE_LEAD_S = 4.0  # a lead over the reader that outlasts most prefills


class Backlog(NamedTuple):
    prefill_tokens: int
    prefill_work: float
    waiting_tokens: int  # the part of `prefill_tokens` that has no blocks yet
    streams_ahead: float  # each counts from 0 to 1, by how far it is ahead of its reader


def measure_backlog(
    scheduler: Scheduler,
    kv: KVCacheManager,
    in_flight: list[PrefillChunk],
    cost: StepCostModel,
    now: float,
) -> Backlog:
    chunks = [_waiting_prefill(sequence, kv) for sequence in scheduler.waiting]
    waiting_tokens, streams_ahead = sum([chunk.num_tokens for chunk in chunks]), 0.0
    chunks += in_flight
    for sequence in scheduler.running:
        if (own := sequence.allocation) and own.num_scheduled_tokens < own.prefill_end:
            chunks.append(PrefillChunk(own.num_scheduled_tokens, own.remaining_prefill))
        elif sequence.first_token_at is not None:
            generated = len(sequence.tokens) - len(sequence.request.prompt)
            lead_s = _READING_S * generated - (now - sequence.first_token_at)
            streams_ahead += 1 - math.exp(-max(0.0, lead_s) / _SAFE_LEAD_S)
    return Backlog(
        prefill_tokens=sum(chunk.num_tokens for chunk in chunks),
        prefill_work=sum(cost.work(c.start, c.num_tokens) for c in chunks),
        waiting_tokens=waiting_tokens,
        streams_ahead=streams_ahead,
    )


def _waiting_prefill(sequence: Sequence, kv: KVCacheManager) -> PrefillChunk:
    """Measured anew each time, since the blocks that it would reuse may be evicted as it waits."""
    blocks, expected = kv.match(sequence), sequence.expected_hit
    if blocks >= expected.cached:
        blocks = max(blocks, expected.blocks)
    start = sequence.first_position(blocks * kv.block_size)
    return PrefillChunk(start, len(sequence.tokens) - start)
