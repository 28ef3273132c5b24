"""A step's tokens and positions.

On a GPU a step is launched before the tokens of the one ahead have reached the host. The device
then fills in each sequence's last token, and how far its draft has held.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from replica.worker.sequence import WorkerSequence
from warmroute_kernels.interface import PAGE, Batch, Kernels

_NO_MATCH = -2  # equal to no pick


class Run(NamedTuple):
    sequence: WorkerSequence
    tokens: list[int]  # to compute; they end with the draft
    draft: list[int]


class Awaited(NamedTuple):
    """A sequence's place among picks that are still on the device."""

    row: int
    draft: list[int]


class Inputs(NamedTuple):
    tokens: torch.Tensor
    batch: Batch
    given: tuple[torch.Tensor, torch.Tensor] | None  # places, and the embeddings that requests gave

    def with_given(self, embedded: torch.Tensor) -> torch.Tensor:
        if self.given:
            embedded.index_copy_(0, self.given[0], self.given[1].to(embedded.dtype))
        return embedded


def prepare(
    kernels: Kernels,
    runs: Sequence[Run],
    awaited: dict[WorkerSequence, Awaited],
    picks: torch.Tensor | None,
) -> Inputs:
    batch = _batch(runs)
    given = _given(kernels, runs, batch)
    tokens = kernels.upload(np.array([token for run in runs for token in run.tokens], np.int64))
    waiting = {n: awaited[run.sequence] for n, run in enumerate(runs) if run.sequence in awaited}
    if picks is None or not waiting:
        return Inputs(tokens, batch, given)

    # A line for each sequence: its first token's place, its first row, then its draft.
    width = 1 + max(len(draft) for _, draft in waiting.values())
    lines = [[row, *draft, *[_NO_MATCH] * (width - len(draft))] for row, draft in waiting.values()]
    table = kernels.upload(np.column_stack([batch.starts[[*waiting]], lines]))
    places, rows = table[:, 0], table[:, 1]
    if width > 1:
        following = rows[:, None] + torch.arange(width, device=kernels.device)
        right = picks[following.clamp_(max=len(picks) - 1)] == table[:, 2:]
        held = right.cumprod(1).sum(1)
        # Each token takes the shift that stands at its sequence's first place.
        firsts = kernels.upload(np.repeat(batch.starts[:-1], np.diff(batch.starts)))
        shifts = torch.zeros_like(tokens).index_copy_(0, places, held).index_select(0, firsts)
        rows, batch = rows + held, replace(batch, shifts=shifts)
    # After NO_TOKEN, this step still needs some valid token.
    return Inputs(tokens.index_copy_(0, places, picks[rows].clamp_(min=0)), batch, given)


def _given(
    kernels: Kernels, runs: Sequence[Run], batch: Batch
) -> tuple[torch.Tensor, torch.Tensor] | None:
    places, rows = [], []
    for index, (sequence, tokens, _) in enumerate(runs):
        if sequence.embeds is not None and sequence.position < sequence.prompt_length:
            rows.append(sequence.embeds[sequence.position : sequence.position + len(tokens)])
            places.append(batch.starts[index] + np.arange(len(rows[-1])))
    if not rows:
        return None
    return kernels.upload(np.concatenate(places)), kernels.upload(np.concatenate(rows))


def _batch(runs: Sequence[Run]) -> Batch:
    sequences, counts = [run.sequence for run in runs], [len(run.tokens) for run in runs]
    tables = np.zeros((len(runs), max(len(sequence.pages) for sequence in sequences)), np.int32)
    for table, sequence in zip(tables, sequences, strict=True):
        table[: len(sequence.pages)] = sequence.pages
    starts = np.cumsum([0, *counts], dtype=np.int32)
    owners = np.repeat(np.arange(len(runs)), counts)
    first, shared = np.array([(s.position, s.shared) for s in sequences], np.int32).T
    positions = np.arange(starts[-1], dtype=np.int32) + (first - starts[:-1])[owners]
    slots = tables[owners, positions // PAGE] * PAGE + positions % PAGE
    slots[positions < shared[owners]] = -1
    return Batch(starts, positions, slots, tables)
