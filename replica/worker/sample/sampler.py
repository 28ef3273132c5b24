"""Picks every sequence's next token in one pass, whatever their settings.

Each operation works row by row in a fixed order, so a row's token does not depend on the batch.
"""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replica.protocol.outputs import Logprobs
from replica.protocol.steps import NO_TOKEN
from replica.worker.inputs import SampleRows
from replica.worker.sequence_table import NO_LOGPROBS, SequenceTable
from warmroute_kernels.interface import Kernels

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_HASHER = blake2b(digest_size=6)
_NO_EDITS = np.zeros((0, 4), np.float32)


def uniforms(keys: NDArray[np.uint64]) -> NDArray[np.float64]:
    """For each (seed, choice, position), a number in (0, 1) that any replica would draw."""
    data, digests = keys.astype("<u8").tobytes(), []
    for at in range(0, len(data), 24):
        hasher = _HASHER.copy()
        hasher.update(data[at : at + 24])
        digests.append(hasher.digest())
    numbers: NDArray[np.uint64] = np.array(digests, "S8").view("<u8")  # padded with zeros
    return (numbers + 0.5) / 2**48


class Sampled(NamedTuple):
    tokens: Tensor
    scored: dict[int, int]  # the rows that want logprobs, and their numbers of alternatives
    scores: Tensor | None  # a line for each of those


def sample(
    kernels: Kernels,
    logits: Tensor,
    table: SequenceTable,
    rows: SampleRows,
    bans: tuple[slice, Tensor] | None = None,
) -> Sampled:
    """It changes `logits`, and reads nothing back from the device."""
    alternatives = table.logprobs[rows.slots]
    (listed,) = (alternatives != NO_LOGPROBS).nonzero()
    if wanted := dict(zip(listed.tolist(), alternatives[listed].tolist(), strict=True)):
        scored = kernels.upload(listed)
        logprobs = logits[scored].log_softmax(-1)
    if table.edits:
        _edit(kernels, logits, table, rows)
    if bans:
        logits[bans[0]].masked_fill_(bans[1], -torch.inf)

    tokens = kernels.argmax(logits)
    peaks = logits.gather(1, tokens[:, None])  # NaN counts as the largest value
    filters = table.filters[rows.slots]
    (drawn,) = (filters[:, 0] >= _GREEDY_BELOW).nonzero()
    if len(drawn):
        slots, keys = rows.slots[drawn], np.empty((len(drawn), 3), np.uint64)
        keys[:, :2] = table.seeds[slots]
        keys[:, 2] = table.length[slots] - table.prompt_length[slots] + rows.offsets[drawn]
        picks = kernels.draw(logits, np.column_stack([drawn, filters[drawn], uniforms(keys)]))
        every_row = len(drawn) == len(tokens)
        tokens = picks if every_row else tokens.index_copy_(0, kernels.upload(drawn), picks)
    scores = tabulate(logprobs, tokens[scored], max(wanted.values())) if wanted else None
    return Sampled(tokens.masked_fill_(~peaks[:, 0].isfinite(), NO_TOKEN), wanted, scores)


def _edit(kernels: Kernels, logits: Tensor, table: SequenceTable, rows: SampleRows) -> None:
    tables, edits = [], None
    for row, (slot, drafted) in enumerate(
        zip(rows.slots.tolist(), rows.offsets.tolist(), strict=True)
    ):
        edits = (
            edits.after(int(rows.guesses[row - 1])) if edits and drafted else table.edits.get(slot)
        )
        tables.append(edits.table() if edits else _NO_EDITS)
    starts = np.cumsum([0, *map(len, tables)], dtype=np.int32)
    if starts[-1]:
        kernels.edit_logits(logits, starts, np.concatenate(tables))


def tabulate(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """Lines of: the token's logprob, the likeliest tokens, and their logprobs."""
    top = logprobs.topk(min(alternatives, logprobs.shape[1]))
    parts = logprobs.gather(1, tokens[:, None]), top.indices, top.values
    # JSON has no infinity. OpenAI gives -9999 for a token that is out of the question.
    return torch.cat([part.double() for part in parts], 1).nan_to_num_(-9999, neginf=-9999)


def entry(line: list[float], alternatives: int | None = None) -> Logprobs:
    """Read a line of a table."""
    middle = len(line) // 2 + 1
    tokens = [int(token) for token in line[1:middle][:alternatives]]
    return Logprobs(line[0], tokens, line[middle:][:alternatives])
