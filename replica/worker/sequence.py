"""One sequence, as the worker sees it."""

from collections import Counter
from copy import copy
from typing import TYPE_CHECKING, Self

import numpy as np

from replica.steps import Admission
from replica.worker.drafts import Lookup

if TYPE_CHECKING:
    from llguidance import LLMatcher


class WorkerSequence:
    def __init__(self, admission: Admission, matcher: "LLMatcher | None" = None) -> None:
        self.matcher = matcher
        self.tokens = list(admission.tokens)
        self.prompt_length, self.position = admission.prompt_length, admission.position
        self.shared, self.choice = admission.shared, admission.choice
        self.sampling = admission.sampling
        self.pages = np.empty(0, np.int32)
        self.output_counts = Counter(self.tokens[self.prompt_length :])
        self.output_length = len(self.tokens) - self.prompt_length
        self.lookup = Lookup()
        self.embeds = None
        if admission.embeds:
            self.embeds = np.frombuffer(admission.embeds, np.float32).reshape(
                self.prompt_length, -1
            )
        # The tokens so far, for the repetition penalty. Some may be listed twice.
        self.seen = None
        if self.sampling.repetition_penalty != 1:
            real = self.tokens[self.prompt_length if admission.embeds else 0 :]
            self.seen = np.unique(np.array(real, np.int64))

    def forked(self, token: int) -> Self:
        """A beam that has `token` in place of the last one sampled. Beams have no penalties."""
        child = copy(self)
        child.tokens = [*self.tokens[:-1], token]
        child.sampling = self.sampling._replace(prompt_logprobs=None)
        return child

    def append(self, token: int) -> None:
        if self.seen is not None and token not in self.output_counts:
            self.seen = np.append(self.seen, token)
        if self.matcher is not None:
            self.matcher.consume_token(token)
        self.tokens.append(token)
        self.output_counts[token] += 1
        self.output_length += 1

    def supposing(self, tokens: list[int]) -> Self:
        """What the sampler would see after these tokens."""
        later, sampling = copy(self), self.sampling
        later.output_length += len(tokens)
        if self.seen is not None:
            later.seen = np.append(self.seen, tokens)
        if sampling.presence_penalty or sampling.frequency_penalty:
            later.output_counts = self.output_counts.copy()
            later.output_counts.update(tokens)
        return later
