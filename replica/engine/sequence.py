"""One choice of one request, as the engine sees it."""

from dataclasses import dataclass, field

from replica.kv_cache.blocks import Block
from replica.kv_cache.eviction import Visit
from replica.protocol import BlockHash, GenerationRequest, Logprobs, hash_request


@dataclass(eq=False, slots=True)
class SequenceAllocation:
    """A sequence's place in the worker. Preemption ends it, and results still on their way die."""

    slot: int
    blocks: list[Block]
    published: int  # leading blocks that are in the cache's tree
    prefill_end: int  # tokens known at admission
    scheduled: int  # tokens computed, or that the steps in flight may compute
    sampling: int = 0  # the most tokens that the steps in flight will bring
    synced: int = 0  # leading blocks that the worker knows
    arrives: int = 0  # the transfers that must be done for its blocks to be in place


@dataclass(eq=False, slots=True)
class Sequence:
    request: GenerationRequest
    choice: int
    order: int  # lower is older
    arrival: float
    tokens: list[int]  # the prompt, then the output
    max_length: int
    root: BlockHash
    hashes: list[BlockHash]
    seat: SequenceAllocation | None = None
    matched: int = 0  # leading blocks found in the cache when it was last looked at
    owed: int = 0  # prefill tokens that it adds to the replica's queue
    owed_work: float = 0.0
    visit: Visit = field(default_factory=Visit)
    first_token_at: float | None = None
    cached_tokens: int | None = None  # reused at its first admission
    # The logprobs so far of a prompt that is being scored.
    scores: list[Logprobs] | None = field(default=None, repr=False)

    def hash_up_to(self, length: int, block_size: int) -> None:
        """Hash the whole blocks among the first `length` tokens."""
        start = len(self.hashes) * block_size
        if length >= start + block_size:
            parent = self.hashes[-1] if self.hashes else self.root
            self.hashes += hash_request(
                self.request, self.tokens[start:length], parent, start, block_size
            )

    def first_position(self, shared_tokens: int) -> int:
        """Where computing starts. Logits are not cached, so tokens that need them are redone."""
        needs_logits = len(self.tokens) - 1 if self.scores is None else len(self.scores)
        return min(shared_tokens, needs_logits)
