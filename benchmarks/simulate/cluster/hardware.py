"""A simulated replica's cost model, and the latency SLO. Each field is a flag of `simulate`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """The defaults are an H100 with Llama-3-8B. They come from its limits, and not from a run."""

    kv_tokens: int = 420_000
    token_bytes: int = 131_072  # of KV
    state_bytes: int = 0  # a hybrid model's recurrent state, of which `kv_tokens` is the room too
    step_tokens: int = 4096  # max_num_batched_tokens
    least_step_s: float = 6.2e-3  # the minimum for a step: the time to read the weights
    token_s: float = 33e-6  # to compute a token, without attention
    pair_s: float = 1.09e-9  # attention between a prefill token and one earlier token
    context_s: float = 50e-9  # for each token that a decode attends to
    # These two matter where the workers share their cores with Ray and the gateway.
    request_overhead_s: float = 0.0  # added to the first token's time
    mixed_step_s: float = 0.0  # added to a step that has decodes to stream beside its prefill
    peer_bytes_per_s: float = 0.8e9  # copies through Ray were measured at 0.4 to 1.3 GB/s
    host_bytes_per_s: float = 25e9
    store_bytes_per_s: float = 0.75e9  # the least that `benchmarks store` has measured
    store_delay_s: float = 1e-3
    start_s: float = 60.0  # to start a new replica

    def prefill_s(self, start: int, tokens: int) -> float:
        return tokens * (self.token_s + self.pair_s * (start + (tokens - 1) / 2))

    def meets_slo(self, prompt: int, output: int, ttft_s: float, decode_s: float) -> bool:
        """True if both the time to first token and the time for the other tokens are in bounds."""
        ttft_met = ttft_s <= max(1.0, 3 * self.prefill_s(0, prompt))
        return ttft_met and decode_s <= max(0.5, 0.05 * (output - 1))
