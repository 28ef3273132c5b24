"""One sequence, as the worker sees it."""

from collections import Counter
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from replica.steps import Admission


class WorkerSequence:
    def __init__(self, admission: Admission) -> None:
        self.tokens = list(admission.tokens)
        self.prompt_length, self.position = admission.prompt_length, admission.position
        self.shared, self.choice = admission.shared, admission.choice
        self.sampling = admission.sampling
        self.pages = np.empty(0, np.int32)
        self.output_counts = Counter(self.tokens[self.prompt_length :])

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @cached_property
    def distinct_prompt_tokens(self) -> NDArray[np.int64]:
        return np.unique(self.tokens[: self.prompt_length])

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.output_counts[token] += 1
