"""The seam between the scheduler, which builds a step, and the policy that chooses for it."""

from typing import NamedTuple, Protocol

from replica.engine.batch import ScheduledBatch
from replica.engine.request_queue import TenantQueues
from replica.engine.sequence import Sequence


class Candidate(NamedTuple):
    """A sequence with tokens to prefill. Its first four fields give its place."""

    priority: int
    excess: int  # the slots above a request's share that its request would hold, with it
    deadline: float  # later arrivals may overtake it until then
    order: int
    size: int  # its tokens left to prefill, and those that its request has had
    leaves: int  # to start, it may preempt any other request down to this many sequences
    sequence: Sequence


class BatchBuilder(Protocol):
    """What a policy sees of the scheduler."""

    running: list[Sequence]  # oldest first
    waiting: TenantQueues

    def add_decodes(self, batch: ScheduledBatch, sequences: list[Sequence]) -> None:
        """Add a token of each of these running sequences that is past its prefill."""

    def add_prefills(
        self, batch: ScheduledBatch, candidates: list[Candidate], work: float
    ) -> Candidate | None:
        """Add about this much prefill. Return the candidate that waits for room, if any."""

    def preempt(self, sequence: Sequence, batch: ScheduledBatch) -> None:
        """Make a running sequence wait. It must have no prefill in the batch."""


class SchedulingPolicy(Protocol):
    max_overlapped_s: float  # no second step is sent to the worker behind a longer one

    def fill(self, batch: ScheduledBatch) -> None:
        """Choose a step's tokens, through the `BatchBuilder`, which may ask what follows."""

    def victim_for_decode(self, running: list[Sequence]) -> Sequence:
        """Which of these to preempt when a decode needs a block."""

    def victims_for(
        self, candidate: Candidate, decodes: list[Sequence], missing_blocks: int
    ) -> list[Sequence]:
        """Those to preempt for a slot and these blocks. Empty if all would not be enough.

        `decodes` are those in the step so far.
        """

    def may_pass(self, sequence: Sequence, blocked: Candidate) -> bool:
        """Whether a short sequence may start ahead of one that waits for blocks."""
