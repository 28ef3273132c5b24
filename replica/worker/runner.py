"""The worker: it keeps each sequence's state and runs steps on it.

A GPU is given a step's forward pass while the step ahead still runs. Only the sampler needs that
step's tokens on the host, and they arrive during the forward pass, so the device never waits.
"""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from replica.model.spec import ModelSpec
from replica.steps import Step, StepResult, WorkerInfo
from replica.worker import memory, rehearsal, sampler
from replica.worker.constraints import Constraints
from replica.worker.decoder import Decoder
from replica.worker.device import describe, open_kernels, thread_governor
from replica.worker.drafts import Drafter
from replica.worker.flight import Flight
from replica.worker.inputs import Awaited, Run, prepare
from replica.worker.phases import DeviceClock, HostClock
from replica.worker.sequence import WorkerSequence
from replica.worker.shard import Shard
from replica.worker.tiers import Tiers
from warmroute_kernels.interface import PAGE, Kernels

if TYPE_CHECKING:
    from replica.worker.borrowed import BorrowedDecoder

_SCORED_ROWS = 128  # prompt tokens whose logits are held at once
_WHOLE = Shard()


class Worker:
    """Each step that it is sent has a result to receive, in order."""

    def __init__(
        self, spec: ModelSpec, kernels: Kernels | None = None, shard: Shard = _WHOLE
    ) -> None:
        self._kernels = kernels = kernels or open_kernels(spec, shard)
        self._shard, self.constraints = shard, Constraints(spec)
        self._sequences: dict[int, WorkerSequence] = {}
        self._block_pages = np.arange(spec.settings.block_size // PAGE, dtype=np.int32)
        self._unreceived: deque[Flight] = deque()
        self._unsettled: Flight | None = None  # its tokens are not yet in its sequences
        self._most_rows = rehearsal.most_rows(spec)
        self._fixed_cost = 0.0  # of a step, in tokens of prefill
        hardware, self._govern = describe(kernels), thread_governor(spec, kernels)

        budget, host_blocks = memory.Budget(spec, kernels), memory.host_blocks(spec, kernels)
        with memory.needed_for("weights"):
            self._decoder = _load(spec, kernels, shard)
        if spec.settings.device == "cuda":
            with memory.needed_for("step"):
                self._allocate(blocks := rehearsal.largest_step_blocks(spec))
                self._rehearse(rehearsal.largest_step(spec))
            budget.note_peak(blocks)
            self._allocate(1)  # which lets go of the rest
        blocks = int(shard.least(budget.cache_blocks(), kernels.device))
        with memory.needed_for("cache"):
            self._allocate(blocks, host_blocks)
            self._rehearse(rehearsal.copying_step(blocks if host_blocks else None))
            token_s, fixed_cost = rehearsal.measure_speed(spec, blocks, self._rehearse)
        self._fixed_cost = shard.least(fixed_cost, kernels.device)
        self.info = WorkerInfo(blocks, token_s, hardware, host_blocks, self._tiers.block_bytes)

    @property
    def busy(self) -> bool:
        return bool(self._unreceived)

    def ready(self) -> bool:
        """Whether `receive` would return at once."""
        return self.busy and self._unreceived[0].download.ready()

    @torch.inference_mode()
    def send(self, step: Step) -> None:
        self._govern()
        self._apply(step)
        kernels, ahead = self._kernels, self._unsettled
        runs = self._runs(step, ahead.awaited if ahead else {})
        clock = DeviceClock() if kernels.overlaps else HostClock()
        flight = Flight(runs, clock, *self._tiers.make(step.transfers))
        if runs:
            flight.download = kernels.download(self._launch(flight, ahead))
        else:
            self._settle()
            flight.download = kernels.download([torch.zeros(1, device=kernels.device)])
        self._unreceived.append(flight)
        self._unsettled = flight
        if not kernels.overlaps:
            self._settle()

    def receive(self) -> StepResult:
        return self._unreceived.popleft().result

    def execute(self, step: Step) -> StepResult:
        self.send(step)
        return self.receive()

    def _allocate(self, blocks: int, host_blocks: int = 0) -> None:
        pages = len(self._block_pages)
        pool = self._decoder.allocate_cache(blocks * pages)
        self._tiers = Tiers(self._kernels, self._shard, pool, host_blocks, pages)

    def _rehearse(self, step: Step) -> StepResult:
        result = self.execute(step)
        self._sequences.clear()
        return result

    def _apply(self, step: Step) -> None:
        parents = [self._sequences[parent] for _, parent, _ in step.forks]
        if self._unsettled and not self._unsettled.awaited.keys().isdisjoint(parents):
            self._settle()  # the engine has had that result, so this does not wait
        for slot in step.released:
            self._sequences.pop(slot, None)  # a fork may have ended before it was sent
        for (slot, _, token), parent in zip(step.forks, parents, strict=True):
            self._sequences[slot] = parent.forked(token)
        for admission in step.admitted:
            matcher = self.constraints.matcher(admission)
            self._sequences[admission.slot] = WorkerSequence(admission, matcher)
        per_block = len(self._block_pages)
        for slot, index, blocks in step.tables:
            sequence = self._sequences[slot]
            pages = np.array(blocks, np.int32)[:, None] * per_block + self._block_pages
            sequence.pages = np.append(sequence.pages[: index * per_block], pages)

    def _runs(self, step: Step, awaited: dict[WorkerSequence, Awaited]) -> list[Run]:
        """What a sequence is granted beyond the tokens that it has may go to a draft."""
        granted = [(self._sequences[slot], count) for slot, count in step.runs]
        # An awaited token has a stand-in.
        known = [s.tokens[s.position : s.position + count] or [0] for s, count in granted]
        drafter, runs = Drafter(self._fixed_cost, sum(map(len, known))), []
        room = self._most_rows - len(granted)
        for (sequence, count), tokens in zip(granted, known, strict=True):
            draft, spare = [], min(room, count - len(tokens))
            if spare > 0:
                unchecked = awaited[sequence].draft if sequence in awaited else None
                draft = drafter.draft(sequence.lookup, sequence.tokens, spare, unchecked)
            runs.append(Run(sequence, tokens + draft, draft))
            room -= len(draft)
        return runs

    def _launch(self, flight: Flight, ahead: Flight | None) -> list[Tensor]:
        awaited, picks = (ahead.awaited, ahead.picks) if ahead else ({}, None)
        inputs = prepare(self._kernels, flight.runs, awaited, picks)
        plan = self._kernels.plan(inputs.batch)
        self._tiers.prepare_for(inputs.batch)
        with flight.clock.phase("forward"):
            hidden = self._decoder.forward(inputs, plan)
        with flight.clock.phase("logits"):
            logits, prompt_tables = self._logits(flight, hidden)
        self._settle()
        with flight.clock.phase("sample"):
            tables = [inputs.tokens[:1]] if logits is None else self._sample(flight, logits)
        return tables + prompt_tables

    def _logits(self, flight: Flight, hidden: Tensor) -> tuple[Tensor | None, list[Tensor]]:
        """Advance the sequences. Return the logits to sample from, and the prompts' scores."""
        kernels, rows, tables, end = self._kernels, list[int](), [], 0
        for index, (sequence, tokens, draft) in enumerate(flight.runs):
            start, end, alternatives = end, end + len(tokens), sequence.sampling.prompt_logprobs
            if alternatives is not None:
                first = sequence.position + 1
                scored = sequence.tokens[first : min(first + len(tokens), sequence.prompt_length)]
                for at in range(0, len(scored), _SCORED_ROWS):
                    chosen = kernels.upload(np.array(scored[at : at + _SCORED_ROWS]))
                    logits = self._decoder.logits(hidden[start + at : start + at + len(chosen)])
                    tables.append(sampler.tabulate(logits.log_softmax(-1), chosen, alternatives))
                    flight.scored_prompts.append(index)
            sequence.position += len(tokens) - len(draft)
            if sequence.position >= len(sequence.tokens):
                flight.awaited[sequence] = Awaited(len(rows), draft)
                rows += range(end - len(draft) - 1, end)
        if 0 < len(rows) < end:
            hidden = hidden.index_select(0, kernels.upload(np.array(rows)))
        return self._decoder.logits(hidden) if rows else None, tables

    def _sample(self, flight: Flight, logits: Tensor) -> list[Tensor]:
        rows = list[WorkerSequence]()
        for sequence, (_, draft) in flight.awaited.items():
            rows += [sequence, *(sequence.supposing(draft[: n + 1]) for n in range(len(draft)))]
        bans = self.constraints.masks(self._kernels, flight.awaited, logits.shape[1])
        flight.picks, flight.scored_rows, table = sampler.sample(self._kernels, logits, rows, bans)
        return [flight.picks] if table is None else [flight.picks, table]

    def _settle(self) -> None:
        """Give sequences their new tokens. Ranks do so at the same point, and so draft alike."""
        flight, self._unsettled = self._unsettled, None
        if flight is None:
            return
        for run, tokens in zip(flight.runs, flight.result.tokens, strict=True):
            # A rejected token's keys and values lie past the position, and are written over.
            run.sequence.position += max(0, len(tokens) - 1)
            for token in tokens:
                run.sequence.append(max(token, 0))


def _load(spec: ModelSpec, kernels: Kernels, shard: Shard) -> "Decoder | BorrowedDecoder":
    if not spec.architecture.borrowed:
        return Decoder(spec, kernels, shard)
    from replica.worker.borrowed import BorrowedDecoder  # here, since transformers is slow to load

    return BorrowedDecoder(spec, kernels)
