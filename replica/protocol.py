"""What passes between a replica and its callers: requests, outputs, stats and block hashes."""

import hashlib
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple, TypeAlias

from replica.errors import RequestError

BlockHash: TypeAlias = bytes
FinishReason: TypeAlias = Literal["stop", "length", "error"]

TEMPLATE_TOKENS = 40  # what unrelated prompts may share through the chat template alone
COPY_DELAY_S = 0.1  # of a copy between replicas, whatever its size: both wait for a step to end
_SUMMARY_DEPTHS = [*range(1, 32), *(n << shift for shift in range(1, 20) for n in range(16, 32))]


class SamplingParams(NamedTuple):
    max_tokens: int | None = None  # None: as many as fit
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # the model's end tokens included
    seed: int = 0  # unsigned, 64 bits
    temperature: float = 1.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None  # alternatives to list beside each token's own logprob
    prompt_logprobs: int | None = None  # the same for the prompt, which only choice 0 scores
    grammar: str = ""  # in llguidance's Lark, for the whole answer


class Logprobs(NamedTuple):
    """The model's own distribution at one position, before temperature, bias and penalties."""

    logprob: float
    top_tokens: Sequence[int]
    top_logprobs: Sequence[float]


class PrefixHolder(NamedTuple):
    replica: str
    blocks: int  # of a prompt


class CachedPrefix(NamedTuple):
    hashes: Sequence[BlockHash]
    uses: int


@dataclass(frozen=True)
class GenerationRequest:
    id: str
    tokenizer_fingerprint: str  # of its token ids
    fingerprint: str  # at the root of its hashes
    prompt: list[int] = field(repr=False)
    sampling: SamplingParams
    # Each unfinished choice, with the tokens that it already has if it is being resumed.
    outputs: dict[int, list[int]] = field(default_factory=lambda: {0: []}, repr=False)
    cache_salt: str = field(default="", repr=False)
    # The prompt's block hashes, if the caller has computed them.
    hashes: list[BlockHash] = field(default_factory=list, repr=False)
    suspect: bool = False  # replicas keep dying under it
    holder: PrefixHolder | None = None  # the replica with most of the prompt, to copy it from
    # float32 [tokens, hidden size] in place of the prompt's tokens, which are then all 0.
    embeds: bytes = field(default=b"", repr=False)
    length_penalty: float | None = None  # with one, the choices are the best of a beam search


class EngineOutput(NamedTuple):
    """What one step, or several, added to a choice."""

    request_id: str
    choice: int
    tokens: Sequence[int]
    logprobs: Sequence[Logprobs]
    prompt_logprobs: Sequence[Logprobs]  # from the second prompt token on; in the first output only
    cached_tokens: int
    finish: FinishReason | None


class EngineLoad(NamedTuple):
    version: int  # rises with every change, so that the newer of two reports is known
    running: int
    waiting: int
    prefill_tokens: int  # accepted, and not yet computed
    total_blocks: int
    used_blocks: int
    cached_blocks: int
    token_s: float  # the measured time to prefill one token
    placed_at: float  # when it last accepted a new prefix
    host_blocks: int = 0
    host_cached_blocks: int = 0
    prefill_work: float = 0.0  # the same prefill, in tokens at the start of a prompt
    waiting_blocks: int = 0  # that the sequences which wait will take
    copy_s: float = math.inf  # the measured time to copy one token from a peer
    ahead: float = 0.0  # streams that are too far ahead of their readers to feel a delay


class EngineCounters(NamedTuple):
    """Since the replica started."""

    steps: int = 0
    forward_s: float = 0.0
    logits_s: float = 0.0
    sample_s: float = 0.0
    work_s: float = 0.0  # what its tokens would take at the speed of prefill
    evictions: int = 0
    preemptions: int = 0
    speculated: int = 0  # drafted tokens that proved right
    restored: int = 0  # blocks that came back from the host
    copied: int = 0  # blocks that came from peers


class EngineStats(NamedTuple):
    pid: int
    tokenizer_fingerprint: str
    hardware: str
    block_size: int
    load: EngineLoad
    totals: EngineCounters
    summary: bytes  # sorted uint64 keys of the landmarks that are held, or will be
    host_summary: bytes = b""
    fingerprint: str = ""
    crossover: float = math.inf  # the position at which a token takes twice the time


class EngineUpdate(NamedTuple):
    """One item of a replica's stream. The first accepts the request."""

    replica: str
    started: bool  # until then the request is in the replica's queue
    outputs: list[EngineOutput]
    load: EngineLoad


def root_hash(fingerprint: str, cache_salt: str) -> BlockHash:
    named = f"{len(fingerprint)}:{fingerprint}{cache_salt}".encode(errors="surrogatepass")
    return hashlib.blake2b(named, digest_size=16, person=b"root").digest()


def hash_blocks(parent: BlockHash, tokens: Sequence[int], block_size: int) -> list[BlockHash]:
    """Hash each whole block together with its parent, so that equal hashes mean equal prefixes."""
    data, size, hashes = array("I", tokens).tobytes(), 4 * block_size, []
    for end in range(size, len(data) + 1, size):
        parent = hashlib.blake2b(parent + data[end - size : end], digest_size=16).digest()
        hashes.append(parent)
    return hashes


def is_summary_depth(depth: int) -> bool:
    """Whether summaries list a chain's `depth`th block: the first 32, then 16 per doubling."""
    return depth == last_summary_depth(depth)


def hash_request(
    request: GenerationRequest,
    tokens: Sequence[int],
    parent: BlockHash,
    start: int,
    block_size: int,
) -> list[BlockHash]:
    """Hash the blocks of `tokens`, which are a request's from the position `start` on."""
    hashes, row = [], len(request.embeds) // len(request.prompt)
    embedded = len(request.prompt) - start if request.embeds else 0
    for first in range(0, min(embedded, len(tokens) - block_size + 1), block_size):
        # Such a block has a hash function of its own, so that it can never equal one of tokens.
        digest = hashlib.blake2b(parent, digest_size=16, person=b"embeds")
        digest.update(array("I", tokens[first : first + block_size]))
        digest.update(request.embeds[(start + first) * row : (start + first + block_size) * row])
        hashes.append(parent := digest.digest())
    return hashes + hash_blocks(parent, tokens[len(hashes) * block_size :], block_size)


def last_summary_depth(depth: int) -> int:
    """The most that a summary shows of a chain of this depth."""
    return depth - depth % (1 << max(0, depth.bit_length() - 5))


def summary_key(block_hash: BlockHash) -> int:
    return int.from_bytes(block_hash[:8], "little")


def summary_keys(hashes: Sequence[BlockHash]) -> dict[int, int]:
    """Map the summary keys along a chain to their depths."""
    depths = takewhile(len(hashes).__ge__, _SUMMARY_DEPTHS)
    return {summary_key(hashes[depth - 1]): depth for depth in depths}


def prefill_work(start: int, end: int, crossover: float) -> float:
    """In tokens at the start of a prompt. Later ones take longer, for their attention."""
    return (end - start) * (1 + (start + end) / 2 / crossover)


def is_new_prefix(prompt_tokens: int, hit: int) -> bool:
    return prompt_tokens - hit > max(TEMPLATE_TOKENS, hit)


def check_request(request: GenerationRequest, vocab_size: int, max_tokens: int, limit: str) -> None:
    """Refuse what the model cannot take. `limit` says where the `max_tokens` in all come from."""
    prompt, sampling = request.prompt, request.sampling
    if not prompt:
        raise RequestError("The prompt has no tokens.", "prompt")
    if len(prompt) + (1 if sampling.max_tokens is None else sampling.max_tokens) > max_tokens:
        answer = "at least 1" if sampling.max_tokens is None else sampling.max_tokens
        raise RequestError(
            f"{limit} is {max_tokens} tokens, but the request has {len(prompt)} in its prompt "
            f"and asks for {answer} more.",
            "prompt" if len(prompt) >= max_tokens else "max_tokens",
        )
    check_tokens("prompt", prompt, vocab_size)
    check_tokens("stop_token_ids", sampling.stop_token_ids, vocab_size)
    check_tokens("logit_bias", [token for token, _ in sampling.logit_bias], vocab_size)
    for output in request.outputs.values():
        check_tokens("output", output, vocab_size)


def check_tokens(param: str, tokens: Sequence[int], vocab_size: int) -> None:
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{param} has the token id {token}, but ids run from 0 to {vocab_size - 1}.",
                param,
            )
