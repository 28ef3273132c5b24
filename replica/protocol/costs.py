"""Estimates of work that engines and routers must make alike."""

TEMPLATE_TOKENS = 40  # what unrelated prompts may share through the chat template alone
COPY_DELAY_S = 0.1  # of a copy between replicas, whatever its size: both wait for a step to end


def prefill_work(start: int, end: int, crossover: float) -> float:
    """The cost of positions `start` to `end`, where a token at position 0 costs 1.

    Attention makes later tokens dearer: one at position `crossover` costs 2.
    """
    return (end - start) * (1 + (start + end) / 2 / crossover)


def is_new_prefix(prompt_tokens: int, hit: int) -> bool:
    """True if most of a prompt is uncached, given that its first `hit` tokens are cached."""
    return prompt_tokens - hit > max(TEMPLATE_TOKENS, hit)
