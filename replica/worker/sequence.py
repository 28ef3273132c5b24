"""One sequence, as the worker sees it."""

from collections import Counter
from copy import copy
from typing import Self

import numpy as np

from replica.steps import Admission
from replica.worker.drafts import Lookup

_NONE = np.empty(0, np.int64)


class WorkerSequence:
    def __init__(self, admission: Admission) -> None:
        self.tokens = list(admission.tokens)
        self.prompt_length, self.position = admission.prompt_length, admission.position
        self.shared, self.choice = admission.shared, admission.choice
        self.sampling = admission.sampling
        self.pages = np.empty(0, np.int32)
        self.output_counts = Counter(self.tokens[self.prompt_length :])
        self.output_length = len(self.tokens) - self.prompt_length
        self.lookup = Lookup()
        # The tokens so far, for the repetition penalty. Some may be listed twice.
        self.seen = np.unique(self.tokens) if self.sampling.repetition_penalty != 1 else _NONE

    def append(self, token: int) -> None:
        if len(self.seen) and token not in self.output_counts:
            self.seen = np.append(self.seen, token)
        self.tokens.append(token)
        self.output_counts[token] += 1
        self.output_length += 1

    def supposing(self, tokens: list[int]) -> Self:
        """What the sampler would see after these tokens."""
        later, sampling = copy(self), self.sampling
        later.output_length += len(tokens)
        if len(self.seen):
            later.seen = np.append(self.seen, tokens)
        if sampling.presence_penalty or sampling.frequency_penalty:
            later.output_counts = self.output_counts.copy()
            later.output_counts.update(tokens)
        return later
