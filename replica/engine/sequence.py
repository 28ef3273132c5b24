"""One choice of one request, as the engine sees it."""

from collections import abc, deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from replica.kv_cache.blocks import Block, CacheAccount, WindowBlocks
from replica.protocol.block_hashes import BlockHash
from replica.protocol.outputs import FinishReason, Logprobs
from replica.protocol.requests import GenerationRequest, hash_request
from replica.protocol.steps import GRAMMAR_FAILED, NO_ADAPTER, NO_TOKEN
from replica.protocol.token_ids import TokenIds


class SequenceStatus(Enum):
    WAITING = auto()  # new or preempted, with no allocation
    RUNNING = auto()
    PAUSED = auto()  # a beam that waits for its siblings. It keeps its allocation if it can.
    FINISHED = auto()


@dataclass(eq=False)
class Share:
    """What the scheduler is fair between: all choices of all prompts of one client's request."""

    prefilled_tokens: int = 0


class ExpectedHit(NamedTuple):
    """The leading blocks that a new sequence should not have to compute."""

    blocks: int = 0  # with those that others are yet to compute, or that a peer is yet to send
    cached: int = 0  # in the cache at its arrival. If one is evicted, the rest are in doubt.


@dataclass(eq=False, slots=True)
class WindowTable:
    """A sequence's window blocks, from the index `start` of its block table on."""

    start: int
    blocks: deque[WindowBlocks]
    num_synced: int  # the index up to which the worker has them
    resume_points: tuple[int, ...]  # where a later request is likely to go on from, in blocks
    branches: tuple[int, ...]  # where many are

    @property
    def end(self) -> int:
        return self.start + len(self.blocks)


@dataclass(eq=False, slots=True)
class StateTable:
    """A sequence's recurrent state, and its snapshots. Depths are in blocks."""

    own: WindowBlocks
    writing: deque[tuple[int, WindowBlocks]]  # in the steps in flight, each with its depth
    kept_depth: int  # of its last snapshot that the next does not replace
    latest: WindowBlocks | None = None  # which the next replaces. It may have been evicted.
    origin: WindowBlocks | None = None  # held: the one that it began at, if others will too
    held: WindowBlocks | None = None  # its last, if it is long
    is_synced: bool = False  # the worker has the blocks of `own`

    def references(self) -> list[WindowBlocks]:
        held = filter(None, (self.origin, self.held))
        return [self.own, *(snapshot for _, snapshot in self.writing), *held]


@dataclass(eq=False, slots=True)
class SequenceAllocation:
    """A sequence's slot in the worker, its blocks, and how far it has been scheduled.

    Freed on preemption. Results that arrive for it later are dropped.
    """

    slot: int
    block_table: list[Block]
    num_cached_blocks: int  # leading blocks that are in the prefix cache
    prefill_end: int  # the sequence's length when it was admitted
    num_scheduled_tokens: int  # computed, or being computed by the steps in flight
    num_pending_outputs: int = 0  # the most tokens that the steps in flight may add
    num_synced_blocks: int = 0  # leading entries of the block table that the worker has
    ready_after: int = 0  # its blocks are on the device once this many transfers are done
    adapter_slot: int = NO_ADAPTER
    account: CacheAccount | None = None  # that its new blocks count against
    window_table: WindowTable | None = None
    state_table: StateTable | None = None

    @property
    def remaining_prefill(self) -> int:
        return max(0, self.prefill_end - self.num_scheduled_tokens)


@dataclass(eq=False, slots=True)
class Sequence:
    request: GenerationRequest
    share: Share
    choice: int
    order: int  # lower is older
    arrival: float
    tokens: TokenIds  # the prompt, then the output
    max_length: int
    root: BlockHash
    hashes: list[BlockHash]
    status: SequenceStatus = SequenceStatus.WAITING
    allocation: SequenceAllocation | None = None
    num_matched_blocks: int = 0  # found in the prefix cache at the last look, to resume from
    expected_hit: ExpectedHit = field(default_factory=ExpectedHit)  # for the load, while it waits
    first_token_at: float | None = None
    num_hit_tokens: int | None = None  # found in the cache at its first admission
    num_no_snapshot_tokens: int = 0  # found after those, with no snapshot to resume from
    # Gathered here until its first output. None if they are not wanted, or have been sent.
    prompt_logprobs: list[Logprobs] | None = field(default=None, repr=False)

    @property
    def adapter(self) -> str:
        return self.request.namespace.adapter

    @property
    def tenant(self) -> str:
        return self.request.tenant.name

    def hash_up_to(self, length: int, block_size: int) -> None:
        """Hash the full blocks among the first `length` tokens."""
        start = len(self.hashes) * block_size
        if length >= start + block_size:
            parent = self.hashes[-1] if self.hashes else self.root
            self.hashes += hash_request(
                self.request, self.tokens[start:length], parent, start, block_size
            )

    def first_position(self, shared_tokens: int) -> int:
        """Where computing starts. Logits are not cached, so tokens that need them are redone."""
        if self.prompt_logprobs is None:
            return min(shared_tokens, len(self.tokens) - 1)
        return min(shared_tokens, len(self.prompt_logprobs))

    def append(self, sampled: abc.Sequence[int]) -> FinishReason | None:
        """Add sampled tokens up to the first that ends the sequence, and return why it ends."""
        tokens = self.tokens
        if len(tokens) == self.max_length:  # max_tokens is 0
            return "length"
        for token in sampled:
            if token == NO_TOKEN:
                return "error"
            if token == GRAMMAR_FAILED:
                return "grammar_error"
            tokens.append(token)
            if token in self.request.sampling.stop_token_ids:
                return "stop"
            if len(tokens) == self.max_length:
                return "length"
        return None
