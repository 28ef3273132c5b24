"""The worker: it keeps each sequence's state and runs steps on it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from replica.model.spec import ModelSpec
from replica.protocol import Logprobs, Sampling
from replica.steps import Admission, Step, StepResult, WorkerInfo
from replica.worker import sampler
from replica.worker.decoder import Decoder
from replica.worker.device import cache_blocks, describe, open_kernels, thread_governor
from replica.worker.drafts import Drafter, accepted
from replica.worker.phases import PhaseClock
from replica.worker.sequence import WorkerSequence
from warmroute_kernels.interface import PAGE, Array, Batch, Kernels

_SCORED_ROWS = 128  # prompt tokens whose logits are held at once
_WARM_UP_TOKENS = {"cpu": 48, "cuda": 1024}  # enough to be bound by arithmetic


class _Run(NamedTuple):
    sequence: WorkerSequence
    tokens: list[int]  # to compute; they end with the draft
    draft: list[int]


class Worker:
    def __init__(self, spec: ModelSpec, kernels: Kernels | None = None) -> None:
        self._spec = spec
        self._kernels = kernels or open_kernels(spec)
        self._decoder = Decoder(spec, self._kernels)
        self._sequences: dict[int, WorkerSequence] = {}
        self._block_pages = np.arange(spec.settings.block_size // PAGE, dtype=np.int32)
        blocks = cache_blocks(spec, self._kernels)
        self._decoder.allocate_cache(blocks * len(self._block_pages))
        hardware, self._govern = describe(self._kernels), thread_governor(spec, self._kernels)
        self._fixed_cost = 0.0  # of a step, in tokens of prefill
        self.info = WorkerInfo(blocks, self._warm_up(blocks), hardware)

    @torch.inference_mode()
    def execute(self, step: Step) -> StepResult:
        clock = PhaseClock(self._kernels.device)
        self._govern()
        self._apply(step)
        runs = self._runs(step)
        batch = _batch([(run.sequence, len(run.tokens)) for run in runs])
        hidden = self._decoder.forward([t for r in runs for t in r.tokens], batch)
        clock.lap()

        starts, prompt_logprobs, rows = batch.starts.tolist(), {}, list[int]()
        for index, (sequence, tokens, draft) in enumerate(runs):
            end = starts[index + 1]
            if sequence.sampling.prompt_logprobs is not None:
                prompt_logprobs[index] = self._score_prompt(sequence, hidden[starts[index] : end])
            sequence.position += len(tokens) - len(draft)
            if sequence.position == len(sequence.tokens):
                rows += range(end - len(draft) - 1, end)
        logits = self._decoder.logits(hidden[rows]) if rows else None
        clock.lap()

        new_tokens, logprobs = self._sample(runs, logits)
        clock.lap()
        return StepResult(new_tokens, logprobs, prompt_logprobs, clock.microseconds())

    def _runs(self, step: Step) -> list[_Run]:
        """What a sequence is granted beyond the tokens that it has may go to a draft."""
        granted = [(self._sequences[slot], count) for slot, count in step.runs]
        known = [s.tokens[s.position : s.position + count] for s, count in granted]
        drafter, runs = Drafter(self._fixed_cost, sum(map(len, known))), []
        for (sequence, count), tokens in zip(granted, known, strict=True):
            spare = count - len(tokens)
            draft = drafter.draft(sequence.lookup, sequence.tokens, spare) if spare else []
            runs.append(_Run(sequence, tokens + draft, draft))
        return runs

    def _sample(
        self, runs: list[_Run], logits: torch.Tensor | None
    ) -> tuple[list[list[int]], dict[int, list[Logprobs]]]:
        new_tokens: list[list[int]] = [[] for _ in runs]
        logprobs: dict[int, list[Logprobs]] = {}
        if logits is None:
            return new_tokens, logprobs
        first_rows, rows = {}, list[WorkerSequence]()
        for index, (sequence, _, draft) in enumerate(runs):
            if sequence.position == len(sequence.tokens):
                first_rows[index] = len(rows)
                rows += [sequence, *(sequence.supposing(draft[: n + 1]) for n in range(len(draft)))]
        picks, entries = sampler.sample(self._kernels, logits, rows)
        for index, row in first_rows.items():
            sequence, _, draft = runs[index]
            count = accepted(draft, picks[row : row + len(draft)])
            new_tokens[index] = picks[row : row + count]
            if row in entries:
                logprobs[index] = [entries[row + n] for n in range(count)]
            # A rejected token's keys and values lie past the position, and are written over.
            sequence.position += count - 1
            for token in new_tokens[index]:
                # After NO_TOKEN, the step already in flight still needs some valid token.
                sequence.append(max(token, 0))
        return new_tokens, logprobs

    def _apply(self, step: Step) -> None:
        for slot in step.released:
            del self._sequences[slot]
        for admission in step.admitted:
            self._sequences[admission.slot] = WorkerSequence(admission)
        per_block = len(self._block_pages)
        for slot, index, blocks in step.tables:
            sequence = self._sequences[slot]
            pages = np.array(blocks, np.int32)[:, None] * per_block + self._block_pages
            sequence.pages = np.append(sequence.pages[: index * per_block], pages)

    def _score_prompt(self, sequence: WorkerSequence, hidden: Array) -> list[Logprobs]:
        first = sequence.position + 1
        following = sequence.tokens[first : min(first + len(hidden), sequence.prompt_length)]
        scores = []
        for start in range(0, len(following), _SCORED_ROWS):
            tokens = following[start : start + _SCORED_ROWS]
            logits = self._decoder.logits(hidden[start : start + len(tokens)])
            scores += sampler.score(logits, tokens, sequence.sampling.prompt_logprobs or 0)
        return scores

    def _warm_up(self, blocks: int) -> float:
        """Compile the kernels before a request waits for them. Return a token's prefill time."""
        size = self._spec.settings.block_size
        length = min(
            _WARM_UP_TOKENS[self._kernels.device.type], blocks * size, self._spec.max_length
        )
        table = (0, 0, list(range(-(-length // size))))
        seconds: dict[int, float] = {}
        for count in 1, length, 1, length, 1:
            admission = Admission(0, [0] * count, count, 0, 0, 0, Sampling(top_p=0.9, logprobs=1))
            result = self.execute(Step([], [admission], [table], [(0, count)]))
            seconds[count] = min(result.seconds, seconds.get(count, result.seconds))
        self._sequences.clear()
        token_s = seconds[length] / length
        self._fixed_cost = max(0.0, seconds[1] / token_s - 1)
        return token_s


def _batch(runs: Sequence[tuple[WorkerSequence, int]]) -> Batch:
    counts = [count for _, count in runs]
    tables = np.zeros((len(runs), max(len(sequence.pages) for sequence, _ in runs)), np.int32)
    for table, (sequence, _) in zip(tables, runs, strict=True):
        table[: len(sequence.pages)] = sequence.pages
    starts = np.cumsum([0, *counts], dtype=np.int32)
    owners = np.repeat(np.arange(len(runs)), counts)
    first, shared = np.array([(s.position, s.shared) for s, _ in runs], np.int32).T
    positions = np.arange(starts[-1], dtype=np.int32) + (first - starts[:-1])[owners]
    slots = tables[owners, positions // PAGE] * PAGE + positions % PAGE
    slots[positions < shared[owners]] = -1
    return Batch(starts, positions, slots, tables)
