"""How much prefill fits in a step, from the worker's measured speed."""

import math

from replica.protocol.costs import prefill_work

MIN_CHUNK = 16  # tokens; a smaller chunk takes no less time, which goes to reading the weights
# A step with decodes takes only this part of the time, which by default keeps streams at a reader's
# pace through a long prefill. It is not cut below _EFFICIENT_WORK, so a CPU's steps stay whole.
_STREAMING_SHARE, _EFFICIENT_WORK = 0.45, 512
_DECAY = 0.8  # the weight that earlier steps keep at each new one


class StepCostModel:
    """Work is counted as in `prefill_work`, and a unit of it takes `prefill_s_per_token`."""

    def __init__(self, prefill_s_per_token: float, crossover: float, step_s: float) -> None:
        """`step_s` is the time that a step should take."""
        self._crossover, self._step_s = crossover, step_s
        self._seconds, self._work, self.prefill_s_per_token = (
            step_s,
            step_s / prefill_s_per_token,
            prefill_s_per_token,
        )

    @property
    def step_work(self) -> float:
        """The work that fills a step."""
        return self._step_s / self.prefill_s_per_token

    @property
    def efficient_work(self) -> float:
        """A step with less has arithmetic to spare."""
        return min(self.step_work, _EFFICIENT_WORK)

    def work(self, position: int, tokens: int) -> float:
        return prefill_work(position, position + tokens, self._crossover)

    def decode_work(self, tokens: int, positions: int) -> float:
        """The work of single tokens, given the sum of their positions."""
        return tokens + (positions + tokens / 2) / self._crossover

    def prefill_budget(self, decode_work: float) -> float:
        """Decodes go first, but prefills always get half a step, so that they cannot starve."""
        whole = self.step_work
        if decode_work:
            whole = max(_STREAMING_SHARE * whole, self.efficient_work)
        return max(whole - decode_work, whole / 2)

    def chunk(self, position: int, work: float) -> int:
        """The inverse of `work`: how many tokens from `position` on fit in it."""
        base = self._crossover + position
        return max(MIN_CHUNK, int(math.sqrt(base**2 + 2 * self._crossover * work) - base))

    def observe(self, prefill_tokens: int, work: float, seconds: float) -> None:
        """Update `prefill_s_per_token` from a finished step, if that had enough prefill to tell."""
        if prefill_tokens >= MIN_CHUNK:
            self._seconds = _DECAY * self._seconds + seconds
            self._work = _DECAY * self._work + work
            self.prefill_s_per_token = self._seconds / self._work
