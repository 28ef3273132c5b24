"""What a simulated replica can do, and what a request expects of it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """The defaults are an H100 with Llama-3-8B. They come from its limits, and not from a run."""

    kv_tokens: int = 420_000
    token_bytes: int = 131_072
    step_tokens: int = 4096
    least_step_s: float = 6.2e-3  # to read the weights
    token_s: float = 33e-6
    pair_s: float = 1.09e-9  # for a prefill token and one before it
    context_s: float = 50e-9  # for each token that a decode attends to
    peer_bytes_per_s: float = 10e9
    host_bytes_per_s: float = 25e9
    start_s: float = 60.0  # of a new replica

    def prefill_s(self, start: int, tokens: int) -> float:
        return tokens * (self.token_s + self.pair_s * (start + (tokens - 1) / 2))

    def meets_objective(self, prompt: int, output: int, first_s: float, rest_s: float) -> bool:
        soon = first_s <= max(1.0, 3 * self.prefill_s(0, prompt))
        return soon and rest_s <= max(0.5, 0.05 * (output - 1))
