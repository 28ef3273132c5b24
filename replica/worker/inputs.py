"""A step's tokens, positions and pages, and which of its tokens are sampled from.

On a GPU a step is launched before the tokens of the one ahead have reached the host. The device
then fills in each sequence's last token, and how far its draft has held.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from replica.settings import MAX_SPECULATIVE_TOKENS
from replica.worker.sequence_table import Integers, SequenceTable
from warmroute_kernels.interface import PAGE, Batch, Kernels

NO_GUESS = -2  # equal to no pick


class ScheduledTokens(NamedTuple):
    """The sequences of a step. Each computes its `known` tokens, and then any draft."""

    slots: Integers
    known: Integers
    drafts: dict[int, list[int]]  # by index in `slots`


class SampleRows(NamedTuple):
    """The rows of logits: for each sequence that samples, one and then one for each draft token."""

    places: Integers  # of each row's token in the step
    slots: Integers
    offsets: Integers  # draft tokens before the row
    guesses: Integers  # the draft token that follows, or NO_GUESS in a sequence's last row


class Inputs(NamedTuple):
    tokens: torch.Tensor
    batch: Batch
    given: tuple[torch.Tensor, torch.Tensor] | None  # places, and the embeddings that requests gave

    def with_given(self, embedded: torch.Tensor) -> torch.Tensor:
        if self.given:
            embedded.index_copy_(0, self.given[0], self.given[1].to(embedded.dtype))
        return embedded


def prepare(
    kernels: Kernels, table: SequenceTable, runs: ScheduledTokens
) -> tuple[Inputs, SampleRows]:
    slots, counts = runs.slots, runs.known.copy()
    for index, draft in runs.drafts.items():
        counts[index] += len(draft)
    starts, first = _running_total(counts), table.position[slots]
    owners = slots.repeat(counts)
    positions = np.arange(len(owners)) + (first - starts[:-1]).repeat(counts)
    tokens = table.tokens[owners, positions].astype(np.int64)
    for index, draft in runs.drafts.items():
        tokens[starts[index + 1] - len(draft) : starts[index + 1]] = draft

    places = table.pages[owners, positions // PAGE] * PAGE + positions % PAGE
    places[positions < table.shared[owners]] = -1
    ends = first + counts + MAX_SPECULATIVE_TOKENS  # a draft in the step ahead may shift them
    widths = np.minimum(ends // PAGE + 1, table.page_count[slots])
    batch = Batch(
        starts=starts,
        positions=positions.astype(np.int32),
        slots=places.astype(np.int32),
        table_starts=_running_total(widths),
        pages=_leading(table.pages, slots, widths),
    )

    # Sampling begins at a sequence's last token. If that is awaited, it is the one at `first`.
    offsets = positions - np.maximum(table.length[slots] - 1, first).repeat(counts)
    (sampled,) = (offsets >= 0).nonzero()
    rows = SampleRows(sampled, owners[sampled], offsets[sampled], np.full(len(sampled), NO_GUESS))
    if runs.drafts:
        (drafted,) = rows.offsets.nonzero()
        rows.guesses[drafted - 1] = tokens[sampled[drafted]]
    return Inputs(kernels.upload(tokens), batch, _given(kernels, table, runs, starts)), rows


def fill_awaited(
    kernels: Kernels, inputs: Inputs, first_rows: Integers, ahead: SampleRows, picks: torch.Tensor
) -> Inputs:
    """Take last tokens from the picks of the step ahead, on the device.

    `first_rows` has each sequence's first row in that step, or -1 if it awaits nothing.
    """
    (waiting,), batch = (first_rows >= 0).nonzero(), inputs.batch
    if not len(waiting):
        return inputs
    parts = batch.starts[waiting], first_rows[waiting]
    if not ahead.offsets.any():
        places, rows = _upload_all(kernels, *parts)
    else:
        firsts = batch.starts[:-1].repeat(np.diff(batch.starts))
        places, rows, guesses, starts = _upload_all(kernels, *parts, ahead.guesses, firsts)
        # A draft holds up to the first row whose pick is not its guess.
        wrong = (picks != guesses).long()
        so_far = wrong.cumsum(0)
        held = torch.searchsorted(so_far, (so_far - wrong)[rows], right=True) - rows
        # Each token takes the shift that stands at its sequence's first place.
        shifts = torch.zeros_like(starts).index_copy_(0, places, held).index_select(0, starts)
        rows, batch = rows + held, replace(batch, shifts=shifts)
    # After NO_TOKEN, this step still needs some valid token.
    inputs.tokens.index_copy_(0, places, picks.index_select(0, rows).clamp_(min=0))
    return inputs._replace(batch=batch)


def _upload_all(kernels: Kernels, *arrays: NDArray[np.integer]) -> list[torch.Tensor]:
    joined = kernels.upload(np.concatenate(arrays, dtype=np.int64))
    return [*joined.split_with_sizes([*map(len, arrays)])]


def _running_total(counts: Integers) -> NDArray[np.int32]:
    totals = np.zeros(len(counts) + 1, np.int32)
    totals[1:] = counts.cumsum()
    return totals


def _leading(matrix: NDArray[np.int32], rows: Integers, widths: Integers) -> NDArray[np.int32]:
    """The starts of some rows, end to end. One long row costs the others nothing."""
    flat, firsts = matrix.ravel().data, rows * matrix.shape[1]
    bounds = zip(firsts.tolist(), (firsts + widths).tolist(), strict=True)
    return np.frombuffer(bytearray().join([flat[first:end] for first, end in bounds]), np.int32)


def _given(
    kernels: Kernels, table: SequenceTable, runs: ScheduledTokens, starts: NDArray[np.int32]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    places, rows = [], []
    for index, slot in enumerate(runs.slots.tolist() if table.embeds else ()):
        if slot in table.embeds and (position := table.position[slot]) < table.prompt_length[slot]:
            rows.append(table.embeds[slot][position : position + runs.known[index]])
            places.append(starts[index] + np.arange(len(rows[-1])))
    if not rows:
        return None
    return kernels.upload(np.concatenate(places)), kernels.upload(np.concatenate(rows))
