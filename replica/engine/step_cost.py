"""How much prefill fits in a step, from the worker's measured speed."""

import math

from replica.protocol import prefill_work

_MIN_CHUNK = 16  # tokens; a smaller chunk takes no less time, which goes to reading the weights
_MEMORY = 0.8  # the weight that earlier steps keep at each new one


class StepCostModel:
    """Work is counted in tokens at position 0. A token at position `crossover` counts twice."""

    def __init__(self, token_s: float, crossover: float, step_s: float) -> None:
        self._crossover, self._step_s = crossover, step_s
        self._seconds, self._work, self.token_s = step_s, step_s / token_s, token_s

    def work(self, position: int, tokens: int) -> float:
        return prefill_work(position, position + tokens, self._crossover)

    def decode_work(self, tokens: int, positions: int) -> float:
        """The work of single tokens, given the sum of their positions."""
        return tokens + (positions + tokens / 2) / self._crossover

    def prefill_budget(self, decode_work: float) -> float:
        """Decodes go first, but prefills always get half a step, so that they cannot starve."""
        whole = self._step_s / self.token_s
        return max(whole - decode_work, whole / 2)

    def chunk(self, position: int, work: float) -> int:
        """The inverse of `work`: the tokens from `position` on that fit."""
        base = self._crossover + position
        return max(_MIN_CHUNK, int(math.sqrt(base**2 + 2 * self._crossover * work) - base))

    def observe(self, prefill_tokens: int, work: float, seconds: float) -> None:
        if prefill_tokens >= _MIN_CHUNK:
            self._seconds = _MEMORY * self._seconds + seconds
            self._work = _MEMORY * self._work + work
            self.token_s = self._seconds / self._work
