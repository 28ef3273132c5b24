"""Adds the recurrent layers' tasks to a step's metadata, whose header has their counts and offsets.

    tables     the pages of each snapshot, then of each sequence's own state
    segments   (begin, end, table offset)
    sequences  (begin, end, table offset, first position, segments offset, offset after those)
    chunks     (begin, end, its sequence's begin)

A begin and an end are indices among the step's tokens. Snapshots cut a sequence into segments, and
the state after a segment is stored in its table. The last segment has the sequence's own table, and
may be empty. Short sequences take the recurrent kernel, and long ones' segments are cut in chunks.
"""

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.gpu import schedule
from warmroute_kernels.interface import Batch

MAX_SHORT_TOKENS = 8  # so the smallest graphs have no chunked kernels
SEGMENT_FIELDS, SEQUENCE_FIELDS, CHUNK_FIELDS = 3, 6, 3
# For each head or tile. The chunked kernels get only enough to fill a card, since most steps have
# no work for them and an empty program still takes its turn.
_GRAPH_PROGRAMS = 64, 2, 8


def graph_programs(size: int) -> tuple[int, ...]:
    """Grid sizes for the short sequences, the long ones and the chunks, in a graph of that size."""
    short, long, chunks = _GRAPH_PROGRAMS
    max_long = size // (MAX_SHORT_TOKENS + 1)
    return min(size, short), min(max_long, long), min(max_long, chunks)


def with_state_tasks(metadata: NDArray[np.int32], batch: Batch, chunk: int) -> NDArray[np.int32]:
    """Return `metadata` with the tasks appended. It runs every step, so NumPy calls are few."""
    assert batch.state_tables
    pages, snapshot_tokens, snapshot_pages = batch.state_tables
    begins, ends = batch.starts[:-1], batch.starts[1:]

    cuts = np.concatenate([snapshot_tokens + 1, ends])
    order = cuts.argsort(kind="stable")  # a sequence's own state comes after its snapshots
    bounds, tables = np.append(0, cuts[order]), len(metadata) + order * pages.shape[1]
    segments = np.array([bounds[:-1], bounds[1:], tables]).T
    (own,) = (order >= len(snapshot_tokens)).nonzero()
    first_segments = np.append(0, own + 1)

    offset = len(metadata) + snapshot_pages.size + pages.size
    offsets = offset + SEGMENT_FIELDS * first_segments
    sequences = np.array([begins, ends, tables[own], batch.positions[begins]])
    sequences = np.vstack([sequences, offsets[:-1], offsets[1:]]).T
    is_long = ends - begins > MAX_SHORT_TOKENS
    short, long, chunks = sequences, sequences[:0], segments[:0]
    if is_long.any():
        short, long = sequences[~is_long], sequences[is_long]
        long = long[(long[:, 0] - long[:, 1]).argsort()]  # the longest first
        owners = np.arange(len(begins)).repeat(np.diff(first_segments))
        chunks = _chunks(segments[is_long[owners]], begins[owners[is_long[owners]]], chunk)

    offset += segments.size
    for field, entries in zip(schedule.STATE_LISTS, (short, long, chunks), strict=True):
        metadata[field], metadata[field + 1] = len(entries), offset
        offset += entries.size
    parts = [metadata, snapshot_pages, pages, segments, short, long, chunks]
    return np.concatenate(parts, axis=None, dtype=np.int32)


def _chunks(
    segments: NDArray[np.int64], sequence_begins: NDArray[np.int32], size: int
) -> NDArray[np.int64]:
    counts = -(-(segments[:, 1] - segments[:, 0]) // size)
    begins = segments[:, 0].repeat(counts) + size * schedule.concat_aranges(counts)
    ends = np.minimum(begins + size, segments[:, 1].repeat(counts))
    return np.array([begins, ends, sequence_begins.repeat(counts)]).T
