"""Builds a step's model inputs (token ids, positions, page tables) and its rows of logits.

On a GPU, a step is launched before the previous step's tokens have reached the host. The device
then fills in each sequence's pending token, and shifts its positions past the accepted draft.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replica.settings import MAX_SPECULATIVE_TOKENS
from replica.worker.sequence_table import Integers, SequenceTable
from warmroute_kernels.interface import PAGE_SIZE, Batch, Kernels, PageTables, StateTables

NO_DRAFT_TOKEN = -2  # no draft token follows. It equals no sampled token, not even NO_TOKEN.


class ScheduledTokens(NamedTuple):
    """The sequences of a step. Each computes its known tokens, and then its draft if it has one."""

    slots: Integers
    num_known_tokens: Integers
    drafts: dict[int, list[int]]  # by index in `slots`
    snapshots: Sequence[tuple[int, int, Sequence[int]]] = ()  # as in SchedulerOutput


class SampleRows(NamedTuple):
    """A step's rows of logits. A sequence that samples has one, plus one for each draft token."""

    token_indices: Integers  # of the row's input token among the step's tokens
    slots: Integers
    draft_offsets: Integers  # 0 in a sequence's first row, and n in that of its nth draft token
    next_draft_tokens: Integers  # the one that the row verifies, or NO_DRAFT_TOKEN in the last row


class PromptEmbeds(NamedTuple):
    """Embeddings that requests gave in place of token ids."""

    token_indices: Tensor
    vectors: Tensor


class ModelInputs(NamedTuple):
    tokens: Tensor
    batch: Batch
    prompt_embeds: PromptEmbeds | None = None

    def merge_prompt_embeds(self, embeddings: Tensor) -> Tensor:
        """Overwrite, in place, the rows of `embeddings` that requests gave."""
        if given := self.prompt_embeds:
            embeddings.index_copy_(0, given.token_indices, given.vectors.to(embeddings.dtype))
        return embeddings


def prepare_inputs(
    kernels: Kernels, table: SequenceTable, scheduled: ScheduledTokens
) -> tuple[ModelInputs, SampleRows]:
    slots, query_lens = scheduled.slots, scheduled.num_known_tokens.copy()
    for index, draft in scheduled.drafts.items():
        query_lens[index] += len(draft)
    starts = _cumulative_starts(query_lens)
    num_computed = table.num_computed_tokens[slots]
    token_slots = slots.repeat(query_lens)  # the sequence that each token belongs to
    positions = np.arange(len(token_slots)) + (num_computed - starts[:-1]).repeat(query_lens)
    tokens = table.tokens[token_slots, positions].astype(np.int64)
    for index, draft in scheduled.drafts.items():
        end = starts[index + 1]
        tokens[end - len(draft) : end] = draft

    slot_mapping = (
        table.page_tables[token_slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    )
    slot_mapping[positions < table.num_shared_tokens[token_slots]] = -1  # never written
    # A draft that the previous step accepts moves a sequence's tokens further on.
    max_seq_lens = num_computed + query_lens + MAX_SPECULATIVE_TOKENS
    num_pages = np.minimum(max_seq_lens // PAGE_SIZE + 1, table.num_pages[slots])
    batch = Batch(
        starts=starts,
        positions=positions.astype(np.int32),
        slot_mapping=slot_mapping.astype(np.int32),
        table_starts=_cumulative_starts(num_pages),
        pages=_concat_row_prefixes(table.page_tables, slots, num_pages),
        window_tables=_window_tables(table, slots, num_pages) if table.window else None,
        state_tables=_state_tables(table, scheduled, starts) if table.state_pages.size else None,
    )

    # Sampling begins at a sequence's last token. If that is pending, it is at `num_computed`.
    last_positions = np.maximum(table.num_tokens[slots] - 1, num_computed)
    offsets = positions - last_positions.repeat(query_lens)
    (token_indices,) = (offsets >= 0).nonzero()
    rows = SampleRows(
        token_indices=token_indices,
        slots=token_slots[token_indices],
        draft_offsets=offsets[token_indices],
        next_draft_tokens=np.full(len(token_indices), NO_DRAFT_TOKEN),
    )
    if scheduled.drafts:
        (draft_rows,) = rows.draft_offsets.nonzero()
        rows.next_draft_tokens[draft_rows - 1] = tokens[token_indices[draft_rows]]
    device_tokens = kernels.upload(tokens)
    prompt_embeds = _gather_prompt_embeds(kernels, table, scheduled, starts)
    return ModelInputs(device_tokens, batch, prompt_embeds), rows


def fill_pending_tokens(
    kernels: Kernels,
    inputs: ModelInputs,
    first_rows: Integers,
    previous_rows: SampleRows,
    previous_tokens: Tensor,
) -> ModelInputs:
    """Copy the tokens that the previous step sampled into this step's inputs, on the device.

    `first_rows` has each sequence's first row in that step, or -1 if it has no pending token.
    """
    (pending,) = (first_rows >= 0).nonzero()
    if not len(pending):
        return inputs
    batch = inputs.batch
    indices = batch.starts[pending], first_rows[pending]
    if not previous_rows.draft_offsets.any():
        token_indices, rows = _upload_together(kernels, *indices)
    else:
        start_of_token = batch.starts[:-1].repeat(np.diff(batch.starts))
        token_indices, rows, draft_tokens, starts = _upload_together(
            kernels, *indices, previous_rows.next_draft_tokens, start_of_token
        )
        # A draft is accepted up to the first row whose sampled token differs from it.
        mismatch = (previous_tokens != draft_tokens).long()
        total = mismatch.cumsum(0)
        num_accepted = torch.searchsorted(total, (total - mismatch)[rows], right=True) - rows
        # Write each sequence's shift at its first token, and then spread it to its other tokens.
        shifts = torch.zeros_like(starts).index_copy_(0, token_indices, num_accepted)
        batch = replace(batch, position_offsets=shifts.index_select(0, starts))
        rows = rows + num_accepted
    # A sequence that sampled NO_TOKEN still needs some valid input token in this step.
    tokens = previous_tokens.index_select(0, rows).clamp_(min=0)
    inputs.tokens.index_copy_(0, token_indices, tokens)
    return inputs._replace(batch=batch)


def _upload_together(kernels: Kernels, *arrays: NDArray[np.integer]) -> list[Tensor]:
    """Upload several arrays with one copy."""
    joined = kernels.upload(np.concatenate(arrays, dtype=np.int64))
    return [*joined.split_with_sizes([*map(len, arrays)])]


def _window_tables(table: SequenceTable, slots: Integers, num_pages: Integers) -> PageTables:
    """Each table from the first page that the step's first token sees."""
    first_pages = np.maximum(table.num_computed_tokens[slots] + 1 - table.window, 0) // PAGE_SIZE
    lengths = np.minimum(num_pages, table.num_window_pages[slots]) - first_pages
    starts = _cumulative_starts(lengths)
    columns = np.arange(starts[-1]) + (first_pages - starts[:-1]).repeat(lengths)
    pages = np.ascontiguousarray(table.window_tables[slots.repeat(lengths), columns].T)
    return PageTables(first_pages.astype(np.int32), starts, pages)


def _state_tables(
    table: SequenceTable, scheduled: ScheduledTokens, starts: NDArray[np.int32]
) -> StateTables:
    offsets = starts[:-1] - table.num_computed_tokens[scheduled.slots]  # from a position to a token
    tokens = [offsets[index] + length - 1 for index, length, _ in scheduled.snapshots]
    pages = table.pages_of_states([block_ids for *_, block_ids in scheduled.snapshots])
    return StateTables(table.state_pages[scheduled.slots], np.array(tokens, np.int32), pages)


def _cumulative_starts(lengths: Integers) -> NDArray[np.int32]:
    """Where each item starts when they are laid end to end, and then where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int32)
    starts[1:] = lengths.cumsum()
    return starts


def _concat_row_prefixes(
    matrix: NDArray[np.int32], rows: Integers, lengths: Integers
) -> NDArray[np.int32]:
    """Concatenate each `matrix[row, :length]`. With no padding, a long row slows no others."""
    flat, starts = matrix.ravel().data, rows * matrix.shape[1]
    bounds = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.frombuffer(bytearray().join([flat[start:end] for start, end in bounds]), np.int32)


def _gather_prompt_embeds(
    kernels: Kernels, table: SequenceTable, scheduled: ScheduledTokens, starts: NDArray[np.int32]
) -> PromptEmbeds | None:
    if not table.prompt_embeds:
        return None
    token_indices, vectors = [], []
    for index, slot in enumerate(scheduled.slots.tolist()):
        if slot not in table.prompt_embeds:
            continue
        if (left := table.prompt_length[slot] - table.num_computed_tokens[slot]) > 0:
            chunk = table.prompt_embeds[slot][-left:][: scheduled.num_known_tokens[index]]
            vectors.append(chunk)
            token_indices.append(starts[index] + np.arange(len(chunk)))
    if not vectors:
        return None
    return PromptEmbeds(
        token_indices=kernels.upload(np.concatenate(token_indices)),
        vectors=kernels.upload(np.concatenate(vectors)),
    )
