"""Dummy steps that a worker runs at start-up, to compile kernels and measure memory and speed."""

from collections.abc import Callable

from replica.model_config.spec import ModelSpec
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.steps import (
    BlockTransfer,
    ModelRunnerOutput,
    NewRequestData,
    SchedulerOutput,
    max_logit_rows,
)

_PREFILL_TOKENS = {"cpu": 48, "cuda": 1024}  # enough to be compute-bound
_WORST_CASE_SAMPLING = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=20)


def largest_step(spec: ModelSpec, state_blocks: int = 0) -> SchedulerOutput:
    """A step with the most tokens and rows of logits. Its sequences all use the same blocks."""
    num_seqs = max_logit_rows(spec.settings)
    token_budget = spec.settings.max_num_batched_tokens
    requests = []
    for slot in range(num_seqs):
        num_later_seqs = num_seqs - 1 - slot  # each needs one token
        length = min(token_budget - num_later_seqs, spec.max_length)
        sampling = _WORST_CASE_SAMPLING._replace(prompt_logprobs=None if slot else 20)
        requests.append(_dummy_request(slot, length, sampling))
        token_budget -= length
    return _prefill_step(spec, requests, largest_step_blocks(spec), state_blocks)


def largest_step_blocks(spec: ModelSpec) -> int:
    longest = min(spec.settings.max_num_batched_tokens, spec.max_length)
    return -(-longest // spec.settings.block_size)


def transfer_step(host_block: int | None) -> SchedulerOutput:
    """A step that reads a block, after copying it to `host_block` and back if there is one."""
    transfers = []
    if host_block is not None:
        transfers.append(BlockTransfer(sources=[0], targets=[host_block]))
        transfers.append(BlockTransfer(sources=[host_block], targets=[0]))
    transfers.append(BlockTransfer(sources=[0], targets=[]))
    return SchedulerOutput(transfers=transfers)


def measure_speed(
    spec: ModelSpec,
    num_blocks: int,
    state_blocks: int,
    execute: Callable[[SchedulerOutput], ModelRunnerOutput],
) -> tuple[float, float]:
    """Return the seconds to prefill one token, and a step's fixed cost in such tokens."""
    settings, block_size = spec.settings, spec.settings.block_size
    cache_tokens = (num_blocks - state_blocks) * block_size
    limits = settings.max_num_batched_tokens, cache_tokens, spec.max_length
    prefill_length = min(_PREFILL_TOKENS[settings.device], *limits)
    prefill_blocks = -(-prefill_length // block_size)
    fastest_s: dict[int, float] = {}  # by length
    for length in 1, prefill_length, 1, prefill_length, 1:
        request = _dummy_request(0, length, SamplingParams(top_p=0.9))
        seconds = execute(_prefill_step(spec, [request], prefill_blocks, state_blocks)).seconds
        fastest_s[length] = min(seconds, fastest_s.get(length, seconds))
    prefill_s_per_token = fastest_s[prefill_length] / prefill_length
    return prefill_s_per_token, max(0.0, fastest_s[1] / prefill_s_per_token - 1)


def _dummy_request(slot: int, length: int, sampling: SamplingParams) -> NewRequestData:
    return NewRequestData(
        slot=slot,
        tokens=[0] * length,
        prompt_length=length,
        num_computed_tokens=0,
        num_shared_tokens=0,
        choice=0,
        sampling=sampling,
    )


def _prefill_step(
    spec: ModelSpec, requests: list[NewRequestData], num_blocks: int, state_blocks: int
) -> SchedulerOutput:
    """A step that computes the whole of each prompt, all in the first `num_blocks` blocks.

    The KV groups write over each other's pages, and no result is used. Any recurrent state takes
    the blocks that follow.
    """
    state_ids = range(num_blocks, num_blocks + state_blocks)
    window_ids = [block for block in range(num_blocks) for _ in spec.kv_groups[1:]]
    return SchedulerOutput(
        new_requests=requests,
        block_table_updates=[(request.slot, 0, range(num_blocks)) for request in requests],
        window_table_updates=[(request.slot, 0, window_ids) for request in requests if window_ids],
        states=[(request.slot, state_ids) for request in requests if state_ids],
        scheduled_tokens=[(request.slot, len(request.tokens)) for request in requests],
    )
