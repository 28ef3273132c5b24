"""The engine's record of a step, kept until the step's result comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from replica.engine.sequence import Sequence, SequenceAllocation
from replica.protocol.steps import NewRequestData


@dataclass(slots=True)
class ScheduledSequence:
    """A step computes positions `start` to `end` of this sequence."""

    sequence: Sequence
    allocation: SequenceAllocation  # no longer the sequence's, if it has been freed since
    start: int
    end: int
    max_outputs: int  # 0 within a prompt, 1 at its end or in a decode, and more with a draft


class PrefillChunk(NamedTuple):
    start: int
    num_tokens: int


@dataclass
class ScheduledBatch:
    # The decodes, and once the step is complete, `prefill_sequences` after them.
    sequences: list[ScheduledSequence] = field(default_factory=list)
    prefill_sequences: list[ScheduledSequence] = field(default_factory=list)
    new_requests: list[NewRequestData] = field(default_factory=list)
    prefills: list[PrefillChunk] = field(default_factory=list)
    num_tokens: int = 0
    work: float = 0.0  # as StepCostModel counts it
    decode_work: float = 0.0  # the decodes' part of that
    transfers_queued: int = 0  # in this step and all earlier ones
    new_request_bytes: int = 0  # roughly, as encoded
    draining_adapter: str | None = None  # gets no more sequences, since another waits for its slot

    def add_new_request(self, new: NewRequestData) -> None:
        self.new_requests.append(new)
        parts = new.embeds, new.sampling.logit_bias, new.sampling.grammar
        self.new_request_bytes += 4 * len(new.tokens) + sum(map(len, parts))
