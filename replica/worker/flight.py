"""A step that has been launched, and how its result is read once it lands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from replica.protocol import Logprobs
from replica.steps import StepResult
from replica.worker import sampler
from replica.worker.drafts import accepted
from replica.worker.inputs import Awaited, Run
from replica.worker.phases import DeviceClock, HostClock
from replica.worker.sequence import WorkerSequence
from warmroute_kernels.interface import Download


@dataclass
class Flight:
    runs: list[Run]
    clock: HostClock | DeviceClock
    contents: list[Download]  # of the blocks that its transfers read
    unfinished_transfers: Callable[[], int]
    download: Download = field(init=False)  # the picks, their scores if any, then prompts' scores
    awaited: dict[WorkerSequence, Awaited] = field(default_factory=dict)
    picks: Tensor | None = None
    scored_rows: dict[int, int] = field(default_factory=dict)  # and their numbers of alternatives
    scored_prompts: list[int] = field(default_factory=list)  # the run of each table

    @cached_property
    def result(self) -> StepResult:
        """This is a step's one wait for the device."""
        first, *tables = self.download.arrays()
        picks, entries = first.astype(np.int64).tolist(), {}
        if self.scored_rows:
            lines = zip(self.scored_rows.items(), tables.pop(0).tolist(), strict=True)
            entries = {row: sampler.entry(line, count) for (row, count), line in lines}
        tokens, logprobs, prompts = [], {}, dict[int, list[Logprobs]]()
        for index, run in enumerate(self.runs):
            rows = range(0)
            if run.sequence in self.awaited:
                row, draft = self.awaited[run.sequence]
                rows = range(row, row + accepted(draft, picks[row : row + len(draft)]))
            tokens.append(picks[rows.start : rows.stop])
            if rows and rows.start in entries:
                logprobs[index] = [entries[row] for row in rows]
        for index, table in zip(self.scored_prompts, tables, strict=True):
            prompts.setdefault(index, []).extend(map(sampler.entry, table.tolist()))
        phases = self.clock.microseconds() or [0, 0, 0]
        contents = [download.arrays()[0].tobytes() for download in self.contents]
        return StepResult(tokens, logprobs, prompts, phases, contents, self.unfinished_transfers())
