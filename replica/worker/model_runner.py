"""The worker: it keeps each sequence's state and runs steps on it.

A GPU is given a step's forward pass while the step ahead still runs. Only the sampler needs that
step's tokens on the host, and they arrive during the forward pass, so the device never waits.
"""

from collections import deque
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from replica.model_config.spec import ModelSpec
from replica.protocol.steps import ModelRunnerOutput, SchedulerOutput, WorkerInfo, max_logit_rows
from replica.worker import memory, warmup
from replica.worker.device import describe, open_kernels, thread_governor
from replica.worker.in_flight import InFlightBatch
from replica.worker.inputs import ScheduledTokens, fill_awaited, prepare
from replica.worker.kv_offloader import KVOffloader
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.models.decoder import Decoder
from replica.worker.sample import sampler
from replica.worker.sample.grammar_masks import GrammarMasks
from replica.worker.sequence_table import SequenceTable
from replica.worker.spec_decode.ngram_proposer import NgramProposer
from replica.worker.timers import DeviceClock, HostClock
from warmroute_kernels.interface import PAGE, Kernels

if TYPE_CHECKING:
    from replica.worker.models.transformers_backend import TransformersDecoder

_SCORED_ROWS = 128  # prompt tokens whose logits are held at once
_WHOLE = Shard()


class ModelRunner:
    """Each step that it is sent has a result to receive, in order."""

    def __init__(
        self, spec: ModelSpec, kernels: Kernels | None = None, shard: Shard = _WHOLE
    ) -> None:
        self._kernels = kernels = kernels or open_kernels(spec, shard)
        self._shard, self.constraints = shard, GrammarMasks(spec)
        self._max_rows, block_size = max_logit_rows(spec.settings), spec.settings.block_size
        vocab, self._block_pages = spec.architecture.vocab_size, block_size // PAGE
        self._table = SequenceTable(self._max_rows, spec.max_length, block_size, vocab)
        self._unreceived: deque[InFlightBatch] = deque()
        self._unsettled: InFlightBatch | None = None  # its tokens are not yet in its sequences
        self._unsampled: InFlightBatch | None = None
        self._fixed_cost = 0.0  # of a step, in tokens of prefill
        hardware, self._govern = describe(kernels), thread_governor(spec, kernels)

        budget, host_blocks = memory.Budget(spec, kernels), memory.host_blocks(spec, kernels)
        with memory.needed_for("weights"):
            self._decoder = _load(spec, kernels, shard)
        if spec.settings.device == "cuda":
            with memory.needed_for("step"):
                self._allocate(blocks := warmup.largest_step_blocks(spec))
                self._rehearse(warmup.largest_step(spec))
            budget.note_peak(blocks)
            self._allocate(1)  # which lets go of the rest
        blocks = int(shard.least(budget.cache_blocks(), kernels.device))
        with memory.needed_for("cache"):
            self._allocate(blocks, host_blocks)
            self._rehearse(warmup.copying_step(blocks if host_blocks else None))
            token_s, fixed_cost = warmup.measure_speed(spec, blocks, self._rehearse)
        self._fixed_cost = shard.least(fixed_cost, kernels.device)
        self.info = WorkerInfo(blocks, token_s, hardware, host_blocks, self._tiers.block_bytes)

    @property
    def busy(self) -> bool:
        return bool(self._unreceived)

    def ready(self) -> bool:
        """Whether `receive` would return at once."""
        return self.busy and self._unreceived[0].download.ready()

    def send(self, step: SchedulerOutput) -> None:
        self.launch(step)
        self.sample()

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> None:
        """The first half of `send`, as far as the logits. It needs no result of the step ahead."""
        self._govern()
        self._apply(step)
        clock = DeviceClock() if self._kernels.overlaps else HostClock()
        first_rows = np.full(self._max_rows, -1)
        flight = InFlightBatch(
            self._runs(step), clock, *self._tiers.make(step.transfers), first_rows
        )
        if step.scheduled_tokens:
            self._forward(flight)
        self._unsampled = flight

    @torch.inference_mode()
    def sample(self) -> None:
        """The second half, which waits for the step ahead. That may be received in between."""
        kernels, flight, self._unsampled = self._kernels, self._unsampled, None
        assert flight is not None
        self._settle()
        tensors = []
        if len(flight.runs.slots):
            with flight.clock.phase("sample"):
                tensors = self._pick(flight)
        tensors = tensors or [torch.zeros(1, device=kernels.device)]  # whose arrival ends the step
        flight.download = kernels.download(tensors + [table for _, table in flight.prompt_scores])
        self._unreceived.append(flight)
        self._unsettled = flight
        if not kernels.overlaps:
            self._settle()

    def receive(self) -> ModelRunnerOutput:
        return self._unreceived.popleft().result()

    def execute(self, step: SchedulerOutput) -> ModelRunnerOutput:
        self.send(step)
        return self.receive()

    def _allocate(self, blocks: int, host_blocks: int = 0) -> None:
        pool = self._decoder.allocate_cache(blocks * self._block_pages)
        self._tiers = KVOffloader(self._kernels, self._shard, pool, host_blocks, self._block_pages)

    def _rehearse(self, step: SchedulerOutput) -> ModelRunnerOutput:
        result = self.execute(step)
        for admission in step.new_requests:
            self._release(admission.slot)
        return result

    def _apply(self, step: SchedulerOutput) -> None:
        table, ahead = self._table, self._unsettled
        if step.forks:
            if ahead and any(ahead.first_rows[parent] >= 0 for _, parent, _ in step.forks):
                self._settle()  # the engine has had that result, so this does not wait
            table.fork(step.forks)
        for slot in step.freed_slots:
            self._release(slot)
        for admission in step.new_requests:
            self._release(admission.slot)  # an engine that was replaced may have left it taken
            table.admit(admission, self.constraints.matcher(admission))
        for update in step.block_table_updates:
            table.set_blocks(*update)

    def _release(self, slot: int) -> None:
        self._table.release(slot)
        if self._unsettled:
            self._unsettled.first_rows[slot] = -1

    def _runs(self, step: SchedulerOutput) -> ScheduledTokens:
        """What a sequence is granted beyond the tokens that it has may go to a draft."""
        table, ahead = self._table, self._unsettled
        slots, granted = (
            np.fromiter(chain.from_iterable(step.scheduled_tokens), np.int64).reshape(-1, 2).T
        )
        # An awaited token counts as known, since the device fills it in.
        known = np.minimum(np.maximum(table.length[slots] - table.position[slots], 1), granted)
        runs = ScheduledTokens(slots, known, {})
        drafter = NgramProposer(self._fixed_cost, int(known.sum()))
        (can_draft,) = (granted > known).nonzero()
        if not (len(can_draft) and drafter.pays(1.0)):
            return runs
        free_rows = self._max_rows - len(slots)
        candidates = np.array([np.arange(len(slots)), slots, table.length[slots], granted - known])
        # A lookup takes the host's time, so with room for few drafts only the oldest are tried.
        for index, slot, length, budget in candidates.T[can_draft[: 2 * free_rows]].tolist():
            tokens = table.tokens[slot, :length].data
            unchecked = ahead.draft_of(slot) if ahead else None
            limit = min(free_rows, budget)
            if draft := drafter.draft(table.lookups[slot], tokens, limit, unchecked):
                runs.drafts[index] = draft
                free_rows -= len(draft)
                if not free_rows:
                    break
        return runs

    def _forward(self, flight: InFlightBatch) -> None:
        kernels, table, runs, ahead = self._kernels, self._table, flight.runs, self._unsettled
        inputs, rows = prepare(kernels, table, runs)
        flight.rows = rows
        if ahead and ahead.picks is not None:
            first_rows = ahead.first_rows[runs.slots]
            inputs = fill_awaited(kernels, inputs, first_rows, ahead.rows, ahead.picks)
        plan = kernels.plan(inputs.batch)
        self._tiers.prepare_for(inputs.batch)
        with flight.clock.phase("forward"):
            hidden = self._decoder.forward(inputs, plan)
        with flight.clock.phase("logits"):
            if table.prompt_logprobs:
                self._score_prompts(flight, hidden, inputs.batch.starts.tolist())
            if 0 < len(rows.places) < len(hidden):
                hidden = hidden.index_select(0, kernels.upload(rows.places))
            flight.logits = self._decoder.logits(hidden) if len(rows.places) else None
        flight.first_rows[rows.slots] = np.arange(len(rows.slots)) - rows.offsets
        table.position[runs.slots] += runs.known

    def _score_prompts(self, flight: InFlightBatch, hidden: Tensor, starts: list[int]) -> None:
        table = self._table
        for index, slot in enumerate(flight.runs.slots.tolist()):
            if (alternatives := table.prompt_logprobs.get(slot)) is None:
                continue
            first = table.position[slot] + 1
            end = min(first + flight.runs.known[index], table.prompt_length[slot])
            scored, own = table.tokens[slot, first:end].astype(np.int64), hidden[starts[index] :]
            for at in range(0, len(scored), _SCORED_ROWS):
                chosen = self._kernels.upload(scored[at : at + _SCORED_ROWS])
                logits = self._decoder.logits(own[at : at + len(chosen)])
                scores = sampler.tabulate(logits.log_softmax(-1), chosen, alternatives)
                flight.prompt_scores.append((index, scores))

    def _pick(self, flight: InFlightBatch) -> list[Tensor]:
        """Return the picks, and their scores if any are wanted."""
        kernels, table, logits, flight.logits = self._kernels, self._table, flight.logits, None
        if logits is None:
            return []
        bans = self.constraints.masks(kernels, table, flight.rows, logits.shape[1])
        picks, flight.scored_rows, scores = sampler.sample(
            kernels, logits, table, flight.rows, bans
        )
        flight.picks = picks
        return [picks] if scores is None else [picks, scores]

    def _settle(self) -> None:
        """Give sequences their new tokens. Ranks do so at the same point, and so draft alike."""
        flight, self._unsettled = self._unsettled, None
        if flight is not None:
            flight.append_to(self._table)


def _load(spec: ModelSpec, kernels: Kernels, shard: Shard) -> "Decoder | TransformersDecoder":
    if not spec.architecture.transformers_backend:
        return Decoder(spec, kernels, shard)
    from replica.worker.models.transformers_backend import (
        TransformersDecoder,  # here, since transformers is slow to load
    )

    return TransformersDecoder(spec, kernels)
