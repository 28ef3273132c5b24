"""The steps that a worker runs before it reports ready, to compile kernels and to measure."""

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

_PREFILL_TOKENS = {"cpu": 48, "cuda": 1024}  # enough to be bound by arithmetic
_DEMANDING = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=20)


def largest_step(spec: ModelSpec) -> SchedulerOutput:
    """The most tokens and the most logits. Its sequences write over each other's blocks."""
    rows, tokens = max_logit_rows(spec.settings), spec.settings.max_num_batched_tokens
    admitted = []
    for slot in range(rows):
        length = min(tokens - (rows - 1 - slot), spec.max_length)
        sampling = _DEMANDING._replace(prompt_logprobs=None if slot else 20)
        admitted.append(NewRequestData(slot, [0] * length, length, 0, 0, 0, sampling))
        tokens -= length
    table = range(largest_step_blocks(spec))
    runs = [(slot, len(admission.tokens)) for slot, admission in enumerate(admitted)]
    return SchedulerOutput([], admitted, [(slot, 0, table) for slot in range(rows)], runs)


def largest_step_blocks(spec: ModelSpec) -> int:
    longest = min(spec.settings.max_num_batched_tokens, spec.max_length)
    return -(-longest // spec.settings.block_size)


def copying_step(host_block: int | None) -> SchedulerOutput:
    moves = (
        []
        if host_block is None
        else [BlockTransfer([0], [host_block]), BlockTransfer([host_block], [0])]
    )
    return SchedulerOutput([], [], [], [], [*moves, BlockTransfer([0], [])])


def measure_speed(
    spec: ModelSpec, blocks: int, execute: Callable[[SchedulerOutput], ModelRunnerOutput]
) -> tuple[float, float]:
    """Return a token's prefill time, and a step's fixed cost in such tokens."""
    settings, size = spec.settings, spec.settings.block_size
    limits = settings.max_num_batched_tokens, blocks * size, spec.max_length
    length = min(_PREFILL_TOKENS[settings.device], *limits)
    table = 0, 0, range(-(-length // size))
    seconds: dict[int, float] = {}
    for count in 1, length, 1, length, 1:
        admission = NewRequestData(0, [0] * count, count, 0, 0, 0, SamplingParams(top_p=0.9))
        result = execute(SchedulerOutput([], [admission], [table], [(0, count)]))
        seconds[count] = min(result.seconds, seconds.get(count, result.seconds))
    token_s = seconds[length] / length
    return token_s, max(0.0, seconds[1] / token_s - 1)
