"""The fleet's memory of the prompts that it has seen, as hashes. It outlasts the caches' own.

Every hash descends from a root that holds the `cache_salt`, so salts never meet here.
"""

import hashlib
import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from replica.protocol.block_hashes import root_hash
from replica.protocol.costs import TEMPLATE_TOKENS
from replica.protocol.requests import GenerationRequest

MAX_BYTES = 64 << 20
_RUN_BYTES, _MARK_BYTES = 450, 150  # beside a run's keys
# Marks stand for stretches of a prompt's uncached text, wherever those lie in it. They begin past
# the tokens where it can have left another prompt.
_SKIPPED, _NEAR, _WINDOW, _MARKS, _ENOUGH = 48, 256, 16, 5, 2
_WEIGHTS = np.random.default_rng(0).integers(1 << 63, size=_WINDOW, dtype=np.uint64) | np.uint64(1)


class Trace(NamedTuple):
    """A prompt, without its text."""

    keys: bytes  # 8 for each block
    reused: int  # blocks, beyond those that unrelated prompts may share, or else 0
    near: tuple[bytes, ...]  # marks of the first of its uncached text
    anywhere: tuple[bytes, ...]


class Recall(NamedTuple):
    blocks: int = 0  # that an earlier prompt began with
    left: bool = False  # one of those went on in another way
    rejoins: bool = False  # its uncached text soon turns into an earlier prompt's
    repeats: bool = False  # a good part of that text is an earlier prompt's


def trace_of(request: GenerationRequest, block_size: int, cached: int) -> Trace:
    keys = b"".join(block_hash[:8] for block_hash in request.hashes)
    reused = -(-cached // block_size) * (cached > TEMPLATE_TOKENS)
    if len(marked := request.prompt[cached + _SKIPPED :]) < _WINDOW or request.embeds:
        return Trace(keys, reused, (), ())
    root = root_hash(request.fingerprint, request.cache_salt)
    windows = sliding_window_view(np.array(marked, np.uint64), _WINDOW) @ _WEIGHTS

    def marks(hashes: NDArray[np.uint64]) -> tuple[bytes, ...]:
        """The windows with the lowest hashes are the same ones when the text has shifted."""
        lowest = np.unique(hashes)[:_MARKS]
        return tuple(hashlib.blake2b(h.tobytes(), digest_size=8, key=root).digest() for h in lowest)

    return Trace(keys, reused, marks(windows[:_NEAR]), marks(windows))


@dataclass(slots=True)
class _Run:
    """Blocks that were first seen together."""

    keys: NDArray[np.uint64]
    marks: tuple[bytes, ...]
    seen_at: float
    continued_at: float = math.inf

    @property
    def size(self) -> int:
        return self.keys.nbytes + _RUN_BYTES + _MARK_BYTES * len(self.marks)


class History:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._runs = OrderedDict[int, _Run]()  # by first key; the least recently used first
        self._marked: dict[bytes, _Run] = {}
        self._spare = max_bytes

    def recall(self, trace: Trace, before: float) -> Recall:
        """Only prompts from `before` count: one that came meanwhile cannot have been evicted."""
        blocks, left = 0, False
        for run, shared in self._path(np.frombuffer(trace.keys, np.uint64)):
            if run.seen_at > before:
                break
            blocks, left = blocks + shared, shared < len(run.keys) or run.continued_at <= before
        known = {
            m
            for m in trace.near + trace.anywhere
            if m in self._marked and self._marked[m].seen_at <= before
        }
        return Recall(
            blocks, left, len(known.intersection(trace.near)) >= _ENOUGH, len(known) >= _ENOUGH
        )

    def add(self, trace: Trace, now: float) -> None:
        path = self._path(keys := np.frombuffer(trace.keys, np.uint64))
        if (blocks := sum(shared for _, shared in path)) < len(keys):
            if path and path[-1][1] == len((last := path[-1][0]).keys):
                last.continued_at = min(last.continued_at, now)
            marks = tuple(m for m in {*trace.near, *trace.anywhere} if m not in self._marked)
            run = self._runs[int(keys[blocks])] = _Run(keys[blocks:].copy(), marks, now)
            self._marked.update(dict.fromkeys(marks, run))
            self._spare -= run.size
        for run, _ in reversed(path):  # so that a run outlasts those that go on from it
            self._runs.move_to_end(int(run.keys[0]))
        while self._spare < 0:
            _, run = self._runs.popitem(last=False)
            self._spare += run.size
            for mark in run.marks:
                del self._marked[mark]

    def _path(self, keys: NDArray[np.uint64]) -> list[tuple[_Run, int]]:
        """The runs along a prompt, and how many blocks it shares with each."""
        path, at = [], 0
        while at < len(keys) and (run := self._runs.get(int(keys[at]))):
            length = min(len(run.keys), len(keys) - at)
            differs = np.flatnonzero(run.keys[:length] != keys[at : at + length])
            path.append((run, shared := int(differs[0]) if len(differs) else length))
            at += shared
        return path
