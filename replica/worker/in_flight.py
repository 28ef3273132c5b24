"""A step that has been launched, and how its result is read once it lands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from replica.protocol.outputs import Logprobs
from replica.protocol.steps import ModelRunnerOutput, StepTimings
from replica.worker.inputs import SampleRows, ScheduledTokens
from replica.worker.sample import sampler
from replica.worker.sequence_table import Integers, SequenceTable
from replica.worker.timers import DeviceClock, HostClock
from warmroute_kernels.interface import Download

_NO_ROWS = SampleRows(*np.zeros((4, 0), np.int64))


@dataclass
class InFlightBatch:
    runs: ScheduledTokens
    clock: HostClock | DeviceClock
    contents: list[Download]  # of the blocks that its transfers read
    unfinished_transfers: Callable[[], int]
    # By slot: its first row of logits, or -1 if it has none or has since been released.
    first_rows: Integers
    rows: SampleRows = _NO_ROWS
    logits: Tensor | None = None  # until they are sampled from
    picks: Tensor | None = None  # a token for each row
    scored_rows: dict[int, int] = field(default_factory=dict)  # and their numbers of alternatives
    prompt_scores: list[tuple[int, Tensor]] = field(default_factory=list)  # each with its run
    download: Download = field(init=False)  # the picks, their scores if any, then prompts' scores

    def draft_of(self, slot: int) -> list[int] | None:
        """None if the slot awaits no token of this step."""
        return self._drafts.get(slot, []) if self.first_rows[slot] >= 0 else None

    def append_to(self, table: SequenceTable) -> None:
        """Give the sequences that are still there their new tokens."""
        rows, (picks, accepted, _) = self.rows, self._arrived
        kept = accepted & (self.first_rows[rows.slots] >= 0)
        table.append(rows.slots[kept], rows.offsets[kept], np.maximum(picks[kept], 0))

    def result(self) -> ModelRunnerOutput:
        rows, (picks, accepted, scores) = self.rows, self._arrived
        if len(picks) == len(self.runs.slots) and not self.runs.drafts:  # one token for each
            tokens = picks[:, None].tolist()
        else:
            counts = np.bincount(rows.slots[accepted], minlength=len(self.first_rows))
            bounds, flat = [0, *counts[self.runs.slots].cumsum().tolist()], picks[accepted].tolist()
            tokens = [flat[first:end] for first, end in pairwise(bounds)]

        logprobs, prompts = dict[int, list[Logprobs]](), dict[int, list[Logprobs]]()
        if self.scored_rows:
            run_of = {slot: index for index, slot in enumerate(self.runs.slots.tolist())}
            lines, *scores = scores
            for (row, count), line in zip(self.scored_rows.items(), lines.tolist(), strict=True):
                if accepted[row]:
                    own = logprobs.setdefault(run_of[rows.slots[row]], [])
                    own.append(sampler.entry(line, count))
        for (index, _), lines in zip(self.prompt_scores, scores, strict=True):
            prompts.setdefault(index, []).extend(map(sampler.entry, lines.tolist()))
        phases = StepTimings(*self.clock.microseconds())
        contents = [download.arrays()[0].tobytes() for download in self.contents]
        return ModelRunnerOutput(
            tokens, logprobs, prompts, phases, contents, self.unfinished_transfers()
        )

    @cached_property
    def _drafts(self) -> dict[int, list[int]]:
        return {int(self.runs.slots[index]): draft for index, draft in self.runs.drafts.items()}

    @cached_property
    def _arrived(self) -> tuple[Integers, NDArray[np.bool_], list[NDArray[np.float64]]]:
        """The picks, which of them stand, and the scores. This is a step's one wait for the device.

        Each pick was made as if the draft before it were right.
        """
        first, *scores = self.download.arrays()
        rows = self.rows
        picks = first[: len(rows.slots)].astype(np.int64)
        if not self.runs.drafts:
            return picks, np.ones(len(picks), bool), scores
        wrong = picks != rows.guesses
        wrong_before = wrong.cumsum() - wrong
        return picks, wrong_before == wrong_before[np.arange(len(picks)) - rows.offsets], scores
