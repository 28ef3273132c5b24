"""What passes between an engine and its worker. The worker keeps state, so a step is a diff."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgpack

from replica.protocol.outputs import Logprobs
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.token_ids import TokenIds, token_ids
from replica.settings import Settings

NO_TOKEN = -1  # sampled where the logits were not finite
GRAMMAR_FAILED = -3  # sampled where a grammar allowed no token, or was too costly to follow
NO_ADAPTER = -1  # the adapter slot of a sequence that runs the base model
_DRAFT_ROWS = 256  # a step with more is bound by arithmetic, and has no use for drafts
_TOKEN_IDS = 0  # msgpack's extension type for them


class WorkerInfo(NamedTuple):
    """What a worker reports once it is ready."""

    blocks: int
    prefill_s_per_token: float  # the time to prefill one token, measured while warming up
    hardware: str = ""  # equal for workers that should be equally fast
    host_blocks: int = 0
    block_bytes: int = 1  # over all ranks
    arithmetic: str = ""  # what the processor decides of a KV block's bits
    # Layers that keep only the last `window` tokens take this many more blocks for each block.
    window_groups: int = 0
    window: int = 0
    state_blocks: int = 0  # that a sequence's recurrent state takes


class NewRequestData(NamedTuple):
    """A sequence that starts in this step, or that starts again after preemption."""

    slot: int  # its row in the worker's arrays, and its id in steps. It is no KV slot.
    tokens: Sequence[int]  # the prompt, then any output so far
    prompt_length: int
    num_computed_tokens: int  # computing starts here
    num_shared_tokens: int  # in its blocks from the prefix cache, whose KV is never written again
    choice: int
    sampling: SamplingParams
    # As in GenerationRequest, but only the rows to compute, or else the last row.
    embeds: bytes = b""
    adapter_slot: int = NO_ADAPTER  # a beam keeps its parent's


class BlockTransfer(NamedTuple):
    """A copy of KV blocks, within the device or between it and host memory.

    With no `targets`, the blocks are returned in the step's output. With no `sources`, they are
    written from `data`.
    """

    sources: Sequence[int]
    targets: Sequence[int]
    data: bytes | memoryview = b""


class SchedulerOutput(NamedTuple):
    """One step. The worker applies `forks` first, and computes `scheduled_tokens` last.

    The lists with an entry for each sequence hold plain tuples: named ones are slower to make,
    and this is done for every sequence at every step.
    """

    freed_slots: Sequence[int] = ()
    new_requests: Sequence[NewRequestData] = ()
    # (slot, start, block ids), which means block_table[start:] = block ids.
    block_table_updates: Sequence[tuple[int, int, Sequence[int]]] = ()
    # (slot, number of tokens to compute). If that reaches the sequence's last token, the next is
    # sampled. If it is more than the sequence has left, the worker may fill the rest with a draft.
    scheduled_tokens: Sequence[tuple[int, int]] = ()
    transfers: Sequence[BlockTransfer] = ()
    # New beams: (slot, the parent's slot before this step, the token in place of its last).
    forks: Sequence[tuple[int, int, int]] = ()
    # As `block_table_updates`, with a block id for each window group at each index.
    window_table_updates: Sequence[tuple[int, int, Sequence[int]]] = ()
    # (slot, block ids) of a sequence's recurrent state. At position 0 it starts as zeros.
    states: Sequence[tuple[int, Sequence[int]]] = ()
    # (index in `scheduled_tokens`, tokens, block ids): copy its state there once it has so many.
    snapshots: Sequence[tuple[int, int, Sequence[int]]] = ()
    # (adapter slot, digest): load this adapter there, before anything is computed.
    adapter_loads: Sequence[tuple[int, str]] = ()


class StepTimings(NamedTuple):
    forward_us: int = 0
    logits_us: int = 0
    sample_us: int = 0


class ModelRunnerOutput(NamedTuple):
    """A step's result. Sequences are named by their index in its `scheduled_tokens`."""

    tokens: Sequence[Sequence[int]]  # none for a prefill that goes on; several with a good draft
    logprobs: Mapping[int, Sequence[Logprobs]]
    prompt_logprobs: Mapping[int, Sequence[Logprobs]]  # of the prompt token after each one computed
    timings: StepTimings
    contents: Sequence[bytes] = ()  # of the blocks that its transfers have read
    unfinished_transfers: int = 0  # of this step and earlier ones

    @property
    def seconds(self) -> float:
        return sum(self.timings) / 1e6


def max_logit_rows(settings: Settings) -> int:
    """The most rows of logits in a step: one for each sequence, and one for each draft token."""
    drafting = min(_DRAFT_ROWS, settings.max_num_seqs * (1 + settings.speculative_tokens))
    return min(max(settings.max_num_seqs, drafting), settings.max_num_batched_tokens)


def encode(message: SchedulerOutput | ModelRunnerOutput) -> bytes:
    return bytes(msgpack.packb(message, default=_pack_token_ids))


def decode_step(data: bytes) -> SchedulerOutput:
    """msgpack gives plain tuples back, so the named ones are made again."""
    step = SchedulerOutput(*msgpack.unpackb(data, use_list=False, ext_hook=_unpack_token_ids))
    if not (step.new_requests or step.transfers):
        return step
    new_requests = map(NewRequestData._make, step.new_requests)
    return step._replace(
        new_requests=[new._replace(sampling=SamplingParams(*new.sampling)) for new in new_requests],
        transfers=[BlockTransfer(*transfer) for transfer in step.transfers],
    )


def decode_result(data: bytes) -> ModelRunnerOutput:
    result = ModelRunnerOutput(*msgpack.unpackb(data, strict_map_key=False))
    return result._replace(
        logprobs=_as_logprobs(result.logprobs),
        prompt_logprobs=_as_logprobs(result.prompt_logprobs),
        timings=StepTimings(*result.timings),
    )


def _pack_token_ids(value: object) -> msgpack.ExtType:
    if not isinstance(value, array):
        raise TypeError(f"a step cannot hold a {type(value).__name__}")
    return msgpack.ExtType(_TOKEN_IDS, value.tobytes())


def _unpack_token_ids(_: int, data: bytes) -> TokenIds:
    return token_ids(data)


def _as_logprobs(plain: Mapping[int, Sequence[Logprobs]]) -> dict[int, list[Logprobs]]:
    return {index: [Logprobs(*entry) for entry in entries] for index, entries in plain.items()}
