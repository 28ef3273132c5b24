"""A sequence's changes to single logits: its bias, its penalties, and the ban on stopping early."""

from bisect import bisect_left
from collections import ChainMap, Counter
from collections.abc import MutableMapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from replica.protocol.sampling_params import SamplingParams

_TOKEN, _BIAS, _PENALTY, _OFFSET = range(4)  # the columns that `Kernels.edit_logits` takes


class LogitEdits:
    """A table with a line for each token that is changed. A new token updates one line."""

    def __init__(
        self, sampling: SamplingParams, prompt: NDArray[np.int32], output: Sequence[int]
    ) -> None:
        self._sampling, self._length = sampling, len(output)
        self._penalizes = _penalizes(sampling)  # if not, the table ignores the output's tokens
        self._counts: MutableMapping[int, int] = Counter(output if self._penalizes else ())
        self._stops = frozenset(sampling.stop_token_ids if sampling.min_tokens else ())
        biased, biases = np.array(sampling.logit_bias).reshape(-1, 2).T
        repeated = prompt if sampling.repetition_penalty != 1 else prompt[:0]
        tokens = np.union1d(biased, repeated).astype(np.int32)
        self._sorted = tokens.data  # the tokens of the first lines
        self._lines: MutableMapping[int, int] = {}  # by token, once it is looked up or added
        self._used = len(self._sorted)
        self._table = table = np.zeros((self._used, 4), np.float32)
        table[:, _TOKEN], table[:, _PENALTY] = tokens, 1
        table[tokens.searchsorted(biased), _BIAS] = biases
        table[tokens.searchsorted(repeated), _PENALTY] = sampling.repetition_penalty
        for token in *self._counts, *self._stops:
            self._update(token)

    @staticmethod
    def needed_for(sampling: SamplingParams) -> bool:
        return bool(_penalizes(sampling) or sampling.logit_bias or sampling.min_tokens)

    def table(self) -> NDArray[np.float32]:
        return self._table[: self._used]

    def append(self, token: int) -> None:
        self._length += 1
        if self._penalizes:
            self._counts[token] += 1
            self._update(token)
        if self._length == self._sampling.min_tokens:
            for stop in self._stops:
                self._update(stop)

    def after(self, token: int) -> Self:
        """The edits with one more token, for the logits that follow a drafted one."""
        if not self._penalizes and self._length >= self._sampling.min_tokens:
            return self
        later = copy(self)
        later._table = self._table.copy()
        later._lines, later._counts = ChainMap({}, self._lines), ChainMap({}, self._counts)
        later.append(token)
        return later

    def _update(self, token: int) -> None:
        sampling, line, offset = self._sampling, self._line(token), 0.0
        if count := self._counts[token]:
            self._table[line, _PENALTY] = sampling.repetition_penalty
            offset = _offset(sampling.presence_penalty, sampling.frequency_penalty, count)
        banned = self._length < sampling.min_tokens and token in self._stops
        self._table[line, _OFFSET] = -np.inf if banned else offset

    def _line(self, token: int) -> int:
        if token not in self._lines:
            line = bisect_left(self._sorted, token)
            if line == len(self._sorted) or self._sorted[line] != token:
                line, self._used = self._used, self._used + 1
                if line == len(self._table):
                    self._table = np.resize(self._table, (line + line // 4 + 64, 4))
                self._table[line] = token, 0, 1, 0
            self._lines[token] = line
        return self._lines[token]


def _penalizes(sampling: SamplingParams) -> bool:
    counted = sampling.presence_penalty or sampling.frequency_penalty
    return bool(counted) or sampling.repetition_penalty != 1


@lru_cache(1024)
def _offset(presence: float, frequency: float, count: int) -> float:
    """Each operation rounds to float32, on which seeded answers depend."""
    return float(-presence - frequency * np.float32(count))
