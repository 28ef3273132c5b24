"""A request as an engine takes it: token ids and sampling parameters, whichever API it came by."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replica.errors import ContextLengthError, RequestError
from replica.protocol.block_hashes import HASH_BYTES, BlockHash, hash_blocks
from replica.protocol.namespace import SHARED, CacheNamespace
from replica.protocol.sampling_params import SamplingParams, unpack_bias
from replica.protocol.token_ids import token_ids

# Clients look for these words.
CONTEXT_LENGTH = "This model's maximum context length"


class TenantShare(NamedTuple):
    """Whose request it is. Tenants that compete get work done in proportion to their weights."""

    name: str = ""  # empty for the operator, and for everybody where there are no tenants
    weight: float = 1.0


NO_TENANT = TenantShare()


class PrefixHolder(NamedTuple):
    replica: str
    blocks: int  # leading blocks of the prompt that it has cached


class RetainedPrefix(NamedTuple):
    """Asks that a prompt's leading tokens stay cached for so long after their last use."""

    tokens: int
    seconds: float


class Lease(NamedTuple):
    """Names a request to the gateway that sent it, which must keep saying that it listens."""

    gateway: str
    number: int  # rises with each request of the gateway


class SessionEnd(NamedTuple):
    """Tells a replica not to expect a session's next turn soon. Only the gateway can know."""

    hashes: Sequence[BlockHash]  # of the session's latest prompt. The early ones may be left out.
    moved: bool  # another replica has taken it over. Otherwise its turn called no tool.


class HeldRequests(NamedTuple):
    """One replica's share of the requests that a gateway holds back, for the autoscaler."""

    requests: float = 0.0
    blocks: float = 0.0  # of their prompts


class LeaseRenewal(NamedTuple):
    """Of the gateway's requests numbered below `sent`, it listens only to those in `numbers`."""

    gateway: str
    sent: int
    numbers: frozenset[int]
    session_ends: tuple[SessionEnd, ...] = ()  # since its last renewal at this replica
    held: HeldRequests = HeldRequests()


@dataclass(frozen=True)
class GenerationRequest:
    """Users' data is kept out of its repr, which Ray may log."""

    id: str  # unique in an engine. A gateway gives each attempt its own.
    tokenizer_fingerprint: str  # an engine refuses token ids from another tokenizer
    fingerprint: str  # of the model that `hashes` are for. Any other hashes the prompt again.
    prompt: Sequence[int] = field(repr=False)  # `make_request` makes it TokenIds
    sampling: SamplingParams = field(repr=False)
    # The unfinished choices by index, each with its tokens so far: none, unless it is resumed.
    outputs: dict[int, list[int]] = field(default_factory=lambda: {0: []}, repr=False)
    namespace: CacheNamespace = field(default=SHARED, repr=False)
    tenant: TenantShare = NO_TENANT
    priority: int = 0  # among its tenant's requests. The lowest goes first, as in vLLM.
    # The prompt's block hashes, if the caller has computed them.
    hashes: list[BlockHash] = field(default_factory=list, repr=False)
    suspect: bool = False  # replicas have crashed while running it
    holder: PrefixHolder | None = None  # the replica with most of the prompt, to copy it from
    # float32 [tokens, hidden size] in place of the prompt's tokens, which are then all 0.
    embeds: bytes = field(default=b"", repr=False)
    parent_id: str = ""  # equal for the prompts of one client's request, which are scheduled as one
    max_tokens_is_ceiling: bool = False  # it is not refused where less room is left
    lease: Lease | None = None  # None: it runs until it ends or is aborted
    retention: tuple[RetainedPrefix, ...] = ()
    # Where other prompts are likely to diverge from it, in tokens. Each keeps its window or its
    # snapshot.
    branch_points: tuple[int, ...] = ()
    generation_prompt_tokens: int = 0  # at its end, that the next turn may write differently
    ends_with_tool_result: bool = False
    session: bytes = field(default=b"", repr=False)  # a digest, and only a hint for the router
    # It has tools, and results of earlier calls. Until a SessionEnd, it is taken to call another.
    is_agent_turn: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """Pickle would take longer for a prompt's thousands of hashes than for all of its ids."""
        return vars(self) | {"hashes": b"".join(self.hashes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, hashes=np.frombuffer(state["hashes"], f"V{HASH_BYTES}").tolist())


def hash_request(
    request: GenerationRequest,
    tokens: Sequence[int],
    parent: BlockHash,
    start: int,
    block_size: int,
) -> list[BlockHash]:
    """Hash the full blocks of `tokens`, which are the request's from position `start` on.

    This is `hash_blocks`, except that it also covers the request's `embeds`.
    """
    hashes, row = [], len(request.embeds) // len(request.prompt)
    salt = request.namespace.group_salt
    embedded = len(request.prompt) - start if request.embeds else 0
    for first in range(0, min(embedded, len(tokens) - block_size + 1), block_size):
        # Such a block has a hash function of its own, so that it can never equal one of tokens.
        digest = hashlib.blake2b(parent, digest_size=HASH_BYTES, person=b"embeds", salt=salt)
        digest.update(token_ids(tokens[first : first + block_size]))
        digest.update(request.embeds[(start + first) * row : (start + first + block_size) * row])
        hashes.append(parent := digest.digest())
    return hashes + hash_blocks(parent, tokens[len(hashes) * block_size :], block_size, salt)


def check_request(request: GenerationRequest, vocab_size: int, max_length: int, note: str) -> None:
    """Refuse what the model cannot take. `note` is a sentence that explains `max_length`."""
    prompt, sampling = request.prompt, request.sampling
    if not prompt:
        raise RequestError("The prompt has no tokens.", "prompt")
    wanted = None if request.max_tokens_is_ceiling and sampling.max_tokens else sampling.max_tokens
    room = 1 if wanted is None else wanted
    if len(prompt) + room > max_length:
        raise ContextLengthError(
            f"{CONTEXT_LENGTH} is {max_length} tokens, but the request has {len(prompt)} in its "
            f"prompt and asks for {'at least 1' if wanted is None else wanted} more.{note}",
            "prompt" if len(prompt) >= max_length else "max_tokens",
            len(prompt),
            max(0, max_length - room),
        )
    check_tokens("prompt", prompt, vocab_size)
    check_tokens("stop_token_ids", sampling.stop_token_ids, vocab_size)
    check_tokens("logit_bias", unpack_bias(sampling.logit_bias)["token"][-1:].tolist(), vocab_size)
    for output in request.outputs.values():
        check_tokens("output", output, vocab_size)


def check_tokens(param: str, tokens: Sequence[int], vocab_size: int) -> None:
    if isinstance(tokens, array):  # which has no negative ones
        tokens = [int(np.asarray(tokens).max(initial=0))]
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{param} has the token id {token}, but ids run from 0 to {vocab_size - 1}.",
                param,
            )
