"""The worker: it keeps each sequence's state and runs steps on it."""

from collections.abc import Sequence

import numpy as np
import torch

from replica.model.spec import ModelSpec
from replica.protocol import Logprobs, Sampling
from replica.steps import Admission, Step, StepResult, WorkerInfo
from replica.worker import sampler
from replica.worker.decoder import Decoder
from replica.worker.device import cache_blocks, describe, open_kernels
from replica.worker.phases import PhaseClock
from replica.worker.sequence import WorkerSequence
from warmroute_kernels.interface import PAGE, Array, Batch, Kernels

_SCORED_ROWS = 128  # prompt tokens whose logits are held at once
_WARM_UP_TOKENS = {"cpu": 48, "cuda": 1024}  # enough to be bound by arithmetic


class Worker:
    def __init__(self, spec: ModelSpec, kernels: Kernels | None = None) -> None:
        self._spec = spec
        self._kernels = kernels or open_kernels(spec)
        self._decoder = Decoder(spec, self._kernels)
        self._sequences: dict[int, WorkerSequence] = {}
        self._block_pages = np.arange(spec.settings.block_size // PAGE, dtype=np.int32)
        blocks = cache_blocks(spec, self._kernels)
        pages = blocks * len(self._block_pages)
        self._caches = [self._kernels.new_cache(pages) for _ in self._decoder.layers]
        self.info = WorkerInfo(blocks, self._warm_up(blocks), describe(self._kernels))

    @torch.inference_mode()
    def execute(self, step: Step) -> StepResult:
        clock = PhaseClock(self._kernels.device)
        self._apply(step)
        runs = [(self._sequences[slot], count) for slot, count in step.runs]
        tokens = [t for s, count in runs for t in s.tokens[s.position : s.position + count]]
        batch = _batch(runs)
        hidden = self._decoder.forward(tokens, batch, self._caches)
        clock.lap()

        starts, prompt_logprobs, sampled = batch.starts.tolist(), {}, []
        for index, (sequence, count) in enumerate(runs):
            if sequence.sampling.prompt_logprobs is not None:
                rows = hidden[starts[index] : starts[index + 1]]
                prompt_logprobs[index] = self._score_prompt(sequence, rows)
            sequence.position += count
            if sequence.position == len(sequence.tokens):
                sampled.append(index)

        last_rows = [starts[index + 1] - 1 for index in sampled]
        logits = self._decoder.logits(hidden[last_rows]) if sampled else None
        clock.lap()

        new_tokens: list[list[int]] = [[] for _ in runs]
        logprobs = {}
        if logits is not None:
            picks, entries = sampler.sample(self._kernels, logits, [runs[i][0] for i in sampled])
            logprobs = {sampled[row]: [entry] for row, entry in entries.items()}
            for index, token in zip(sampled, picks, strict=True):
                new_tokens[index].append(token)
                # After NO_TOKEN, the step already in flight still needs some valid token.
                runs[index][0].append(max(token, 0))
        clock.lap()
        return StepResult(new_tokens, logprobs, prompt_logprobs, clock.microseconds())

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
        for count in 1, length, length:
            admission = Admission(0, [0] * count, count, 0, 0, 0, Sampling(top_p=0.9, logprobs=1))
            result = self.execute(Step([], [admission], [table], [(0, count)]))
        self._sequences.clear()
        return result.seconds / length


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
