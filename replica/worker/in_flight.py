"""A step that has been launched, and how its output is read once the device has finished it."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from replica.protocol.outputs import Logprobs
from replica.protocol.steps import ModelRunnerOutput, StepTimings
from replica.worker.inputs import SampleRows, ScheduledTokens
from replica.worker.kv_offloader import StartedTransfers
from replica.worker.sample.sampler import unpack_logprobs
from replica.worker.sequence_table import Integers, SequenceTable
from replica.worker.timers import DeviceTimer, HostTimer
from warmroute_kernels.interface import Download

NO_ROW = -1
_EMPTY_ROWS = SampleRows(*np.zeros((len(SampleRows._fields), 0), np.int64))


class PromptLogprobs(NamedTuple):
    """The logprobs of a chunk of one prompt, on the device."""

    sequence_index: int  # in the step
    packed: Tensor  # from `pack_logprobs`


class _HostResults(NamedTuple):
    tokens: Integers  # one for each row of logits
    accepted: NDArray[np.bool_]  # false for the rows that follow a rejected draft token
    logprobs: NDArray[np.float64] | None  # packed, for the rows in `num_logprobs`
    prompt_logprobs: list[NDArray[np.float64]]  # packed, for each chunk


@dataclass
class InFlightBatch:
    scheduled: ScheduledTokens
    timer: HostTimer | DeviceTimer
    transfers: StartedTransfers
    # By slot: its first row of logits, or NO_ROW if it has none or has since been freed.
    first_rows: Integers
    rows: SampleRows = _EMPTY_ROWS
    logits: Tensor | None = None  # held from the forward pass until sampling
    sampled_tokens: Tensor | None = None  # one for each row, on the device
    num_logprobs: dict[int, int] = field(default_factory=dict)  # by row, where they are requested
    prompt_logprobs: list[PromptLogprobs] = field(default_factory=list)
    # The sampled tokens, then their logprobs if any, then each chunk of prompt logprobs.
    download: Download = field(init=False)

    def pending_draft(self, slot: int) -> list[int] | None:
        """The slot's draft in this step, maybe empty. None if the step samples nothing for it."""
        return self._drafts_by_slot.get(slot, []) if self.first_rows[slot] >= 0 else None

    def commit(self, table: SequenceTable) -> None:
        """Append the accepted tokens to their sequences, except those that have been freed."""
        rows, results = self.rows, self._results
        kept = results.accepted & (self.first_rows[rows.slots] >= 0)
        tokens = np.maximum(results.tokens[kept], 0)  # NO_TOKEN is no valid input
        table.append_tokens(rows.slots[kept], rows.draft_offsets[kept], tokens)

    def output(self) -> ModelRunnerOutput:
        results = self._results  # first, since the timer can be read only after this wait
        return ModelRunnerOutput(
            tokens=self._tokens_by_sequence(results),
            logprobs=self._logprobs_by_sequence(results),
            prompt_logprobs=self._prompt_logprobs_by_sequence(results),
            timings=StepTimings(*self.timer.microseconds()),
            contents=[read.arrays()[0].tobytes() for read in self.transfers.reads],
            unfinished_transfers=self.transfers.count_unfinished(),
        )

    def _tokens_by_sequence(self, results: _HostResults) -> list[list[int]]:
        slots = self.scheduled.slots
        if len(results.tokens) == len(slots) and not self.scheduled.drafts:
            one_each: list[list[int]] = results.tokens[:, None].tolist()
            return one_each
        counts = np.bincount(self.rows.slots[results.accepted], minlength=len(self.first_rows))
        bounds = [0, *counts[slots].cumsum().tolist()]
        tokens = results.tokens[results.accepted].tolist()
        return [tokens[start:end] for start, end in pairwise(bounds)]

    def _logprobs_by_sequence(self, results: _HostResults) -> dict[int, list[Logprobs]]:
        if results.logprobs is None:
            return {}
        logprobs: dict[int, list[Logprobs]] = {}
        accepted, row_slots = results.accepted, self.rows.slots
        index_of = {slot: index for index, slot in enumerate(self.scheduled.slots.tolist())}
        packed_rows = results.logprobs.tolist()
        for (row, count), packed in zip(self.num_logprobs.items(), packed_rows, strict=True):
            if accepted[row]:
                entries = logprobs.setdefault(index_of[row_slots[row]], [])
                entries.append(unpack_logprobs(packed, count))
        return logprobs

    def _prompt_logprobs_by_sequence(self, results: _HostResults) -> dict[int, list[Logprobs]]:
        logprobs: dict[int, list[Logprobs]] = {}
        for chunk, packed in zip(self.prompt_logprobs, results.prompt_logprobs, strict=True):
            entries = logprobs.setdefault(chunk.sequence_index, [])
            entries.extend(map(unpack_logprobs, packed.tolist()))
        return logprobs

    @cached_property
    def _drafts_by_slot(self) -> dict[int, list[int]]:
        slots = self.scheduled.slots
        return {int(slots[index]): draft for index, draft in self.scheduled.drafts.items()}

    @cached_property
    def _results(self) -> _HostResults:
        """Wait for the download. This is a step's only wait for the device."""
        tokens, *packed = self.download.arrays()
        tokens = tokens[: len(self.rows.slots)].astype(np.int64)
        logprobs = packed.pop(0) if self.num_logprobs else None
        return _HostResults(tokens, self._verify_drafts(tokens), logprobs, prompt_logprobs=packed)

    def _verify_drafts(self, tokens: Integers) -> NDArray[np.bool_]:
        """Return which rows are accepted.

        Each row was sampled as if the draft tokens before it were right, so it is accepted only if
        no earlier row of its sequence has a mismatch.
        """
        if not self.scheduled.drafts:
            return np.ones(len(tokens), bool)
        mismatch = tokens != self.rows.next_draft_tokens
        mismatches_before = mismatch.cumsum() - mismatch
        first_rows = np.arange(len(tokens)) - self.rows.draft_offsets
        accepted: NDArray[np.bool_] = mismatches_before == mismatches_before[first_rows]
        return accepted
