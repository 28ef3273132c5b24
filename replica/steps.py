"""What passes between an engine and its worker. The worker keeps state, so a step is a diff."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgpack

from replica.protocol import Logprobs, SamplingParams
from replica.settings import Settings

NO_TOKEN = -1  # sampled where the logits were not finite
_DRAFT_ROWS = 256  # a step with more is bound by arithmetic, and has no use for drafts


class WorkerInfo(NamedTuple):
    blocks: int
    token_s: float  # the time to prefill one token, measured while warming up
    hardware: str = ""  # equal for workers that should be equally fast
    host_blocks: int = 0
    block_bytes: int = 1  # over all ranks


class NewRequestData(NamedTuple):
    slot: int  # the sequence's name until it is released
    tokens: Sequence[int]  # the prompt, then any output so far
    prompt_length: int
    position: int  # the first token to compute
    shared: int  # tokens in shared blocks, which are never written
    choice: int
    sampling: SamplingParams
    embeds: bytes = b""  # as in a Request


class BlockTransfer(NamedTuple):
    """A copy of blocks. With no targets they go into the result; with no sources, from `data`."""

    sources: Sequence[int]
    targets: Sequence[int]
    data: bytes = b""


class SchedulerOutput(NamedTuple):
    """Applied in the order of its fields, but with the forks second and the runs last."""

    released: Sequence[int]
    admitted: Sequence[NewRequestData]
    tables: Sequence[tuple[int, int, Sequence[int]]]  # (slot, i, blocks): table[i:] = blocks
    # (slot, tokens to compute). Reaching the end samples one more. Any beyond it are for a draft.
    runs: Sequence[tuple[int, int]]
    transfers: Sequence[BlockTransfer] = ()
    # (slot, the parent's slot before this step, the token in place of the parent's last)
    forks: Sequence[tuple[int, int, int]] = ()


class ModelRunnerOutput(NamedTuple):
    tokens: Sequence[Sequence[int]]  # for each run
    logprobs: Mapping[int, Sequence[Logprobs]]  # by the run's index
    prompt_logprobs: Mapping[int, Sequence[Logprobs]]  # of the prompt token after each one computed
    phases: Sequence[int]  # microseconds in the forward pass, the logits and the sampler
    contents: Sequence[bytes] = ()  # of the blocks that its transfers have read
    unfinished_transfers: int = 0  # of this step and earlier ones

    @property
    def seconds(self) -> float:
        return sum(self.phases) / 1e6


def max_logit_rows(settings: Settings) -> int:
    """The most rows of logits in a step: one for each sequence, and one for each draft token."""
    drafting = min(_DRAFT_ROWS, settings.max_num_seqs * (1 + settings.speculative_tokens))
    return min(max(settings.max_num_seqs, drafting), settings.max_num_batched_tokens)


def encode(message: SchedulerOutput | ModelRunnerOutput) -> bytes:
    return bytes(msgpack.packb(message))


def decode_step(data: bytes) -> SchedulerOutput:
    released, admitted, tables, runs, transfers, forks = msgpack.unpackb(data, use_list=False)
    admissions = [
        NewRequestData._make([*head, SamplingParams(*rule), embeds])
        for *head, rule, embeds in admitted
    ]
    return SchedulerOutput(
        released, admissions, tables, runs, [*map(BlockTransfer._make, transfers)], forks
    )


def decode_result(data: bytes) -> ModelRunnerOutput:
    tokens, *scored, phases, contents, unfinished = msgpack.unpackb(data, strict_map_key=False)
    sampled, prompts = (
        {run: [Logprobs(*entry) for entry in entries] for run, entries in by_run.items()}
        for by_run in scored
    )
    return ModelRunnerOutput(tokens, sampled, prompts, phases, contents, unfinished)
