"""What a new request would wait behind at this replica, and whom it would delay."""

import math
from itertools import starmap
from typing import NamedTuple

from replica.engine.scheduler import Scheduler
from replica.engine.step_cost import StepCostModel

_READING_S = 0.05  # for a token; a stream that keeps up with this is not felt to be slow
_SAFE_LEAD_S = 4.0  # over a reader, that outlasts most prefills


class Backlog(NamedTuple):
    tokens: int  # of prefill
    work: float
    unseated_tokens: int
    ahead: float  # streams, each counted by how far it is ahead of its reader


def measure(
    scheduler: Scheduler, in_flight: list[tuple[int, int]], pace: StepCostModel, now: float
) -> Backlog:
    """A prefill is its first position and its length."""
    unseated = sum([sequence.owed for sequence in scheduler.waiting])
    work = sum([sequence.owed_work for sequence in scheduler.waiting])
    prefills, ahead = list(in_flight), 0.0
    for sequence in scheduler.running:
        if (seat := sequence.seat) and seat.scheduled < seat.prefill_end:
            prefills.append((seat.scheduled, seat.prefill_end - seat.scheduled))
        elif sequence.first_token_at is not None:
            answered = len(sequence.tokens) - len(sequence.request.prompt)
            lead_s = _READING_S * answered - (now - sequence.first_token_at)
            ahead += 1 - math.exp(-max(0.0, lead_s) / _SAFE_LEAD_S)
    tokens = unseated + sum(tokens for _, tokens in prefills)
    return Backlog(tokens, work + sum(starmap(pace.work, prefills)), unseated, ahead)
