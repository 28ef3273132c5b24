"""Times single kernels at the model's shapes: attention, recurrence, matmuls and the sampler."""

from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
import triton.testing

from benchmarks.gpu.checks.matmul_checks import FORMATS
from benchmarks.gpu.profiling import profiled, recorded_work
from benchmarks.gpu.results import Checks, Figure
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed import kernel_times
from benchmarks.gpu.speed.kernel_times import DTYPE
from benchmarks.gpu.speed.timing import copy_bandwidth, seconds, seconds_each
from benchmarks.gpu.trace import busy_us, trace_path
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import SamplingRow

_FILTERS = {"no filter": (None, 1.0), "top-p": (None, 0.9), "top-k and top-p": (40, 0.9)}


def checks(scale: Scale, device: torch.device) -> Checks:
    heads, repeats = kernel_times.heads_of(scale), scale.repeats
    kernels = partial(GpuKernels, heads, DTYPE, DTYPE, device)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=DTYPE, device=device)

    def decode(sequences: int, length: int) -> list[Figure]:
        stored = sequences * length * 2 * heads.kv * heads.size * DTYPE.itemsize
        speed = stored / kernel_times.decode_s(kernels(), repeats, sequences, length)
        peak = 1e9 * triton.testing.get_dram_gbps()
        copying = copy_bandwidth(scale.copy_bytes, repeats, device)
        return [
            Figure("gb_per_s", speed / 1e9, "{:.0f} GB/s"),
            Figure("peak_share", speed / peak, "{:.0%} of peak", min=0.86),
            Figure("copy_share", speed / copying, "{:.0%} of a copy"),
        ]

    def prefill() -> list[Figure]:
        counts = heads.query, heads.kv, heads.kv
        q, k, v = (random(1, scale.prefill, n, heads.size).transpose(1, 2) for n in counts)
        sdpa = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
        ours = kernel_times.attention_s(kernels(), repeats, [(0, scale.prefill)])
        return _compare(ours, seconds_each([sdpa] * repeats), "SDPA's", target=0.8)

    def cascade() -> list[Figure]:
        on, off = (
            kernel_times.cascade_s(kernels(cascade=choice), repeats, *scale.cascade)
            for choice in (True, False)
        )
        return _compare(on, off, "plain attention's", target=5)

    def recurrent(conv: bool, sequences: int, tokens: int) -> list[Figure]:
        """Beside the time to read and write the states and the activations at a copy's speed."""
        delta, spans = scale.delta_cases[0][0], [(16, 16 + tokens)] * sequences
        time_s = kernel_times.recurrent_s(kernels(), delta, repeats, spans, conv)
        outputs = delta.channels if conv else delta.value * delta.value_size
        state = outputs * (delta.conv_width - 1 if conv else delta.key_size)
        moved = sequences * (2 * 4 * state + tokens * DTYPE.itemsize * (delta.channels + outputs))
        copying = copy_bandwidth(scale.copy_bytes, repeats, device)
        return [
            Figure("time_us", 1e6 * time_s, "{:.1f} µs"),
            Figure("copy_share", moved / time_s / copying, "{:.0%} of a copy"),
        ]

    def linear(name: str, tokens: int) -> list[Figure]:
        kind, plain = FORMATS[name], 0.0
        assert kind
        for outputs, inputs in kernel_times.mlp_matrices(scale):
            x = random(tokens, inputs)
            weights = (random(outputs, inputs) for _ in range(repeats))
            plain += seconds_each([partial(F.linear, x, weight) for weight in weights])
        return _compare(kernel_times.linear_s(scale, device, kind, tokens), plain, "bfloat16's")

    def mixture(name: str, tokens: int) -> list[Figure]:
        time_s, read = kernel_times.mixture_s(scale, device, FORMATS[name], tokens)
        _, top_k, hidden, width = scale.mixtures[0][1]
        copying = copy_bandwidth(scale.copy_bytes, repeats, device)
        return [
            Figure("time_us", 1e6 * time_s, "{:.0f} µs"),
            Figure("copy_share", read / time_s / copying, "{:.0%} of a copy"),
            Figure("tflops", 6e-12 * tokens * top_k * hidden * width / time_s, "{:.0f} TFLOP/s"),
        ]

    def sampler(rows: int, top_k: int | None, top_p: float) -> list[Figure]:
        """Timed by the profiler: a call uploads its parameters, so a graph cannot capture it."""
        vocab = scale.model["vocab_size"]
        draws = [
            SamplingRow(n, 0.7, top_k or vocab, top_p, 0, (n + 0.5) / rows) for n in range(rows)
        ]
        draw = partial(kernels().draw, (3 * random(rows, vocab)).float(), np.array(draws))
        draw()
        call = Figure("call_us", 1e6 * min(seconds(draw) for _ in range(repeats)), "{:.0f} µs")
        with profiled():
            for _ in range(repeats):
                draw()
        work = recorded_work()
        trace_path().unlink()  # one kernel's trace is not worth saving
        if not work:
            return [call, Figure("device_us", None, "no device events")]
        return [call, Figure("device_us", busy_us(work) / repeats, "{:.0f} µs on the device")]

    for shape in scale.decodes:
        yield "decode attention, {} sequences of {}".format(*shape), partial(decode, *shape)
    yield f"prefill attention, {scale.prefill} tokens", prefill
    name = "cascade, {} sequences with {} shared tokens and {} of their own".format(*scale.cascade)
    yield name, cascade
    for name, conv in ("short convolution", True), ("delta rule", False):
        for batch in scale.batches:
            yield f"decode {name}, batch {batch}", partial(recurrent, conv, batch, 1)
        yield f"prefill {name}, {scale.prefill} tokens", partial(recurrent, conv, 1, scale.prefill)
    for tokens, name in product((*scale.batches, scale.prefill), scale.timed_formats):
        if FORMATS[name]:
            yield f"{name} matrix products, batch {tokens}", partial(linear, name, tokens)
        yield f"{name} mixture, batch {tokens}", partial(mixture, name, tokens)
    for rows, (name, filters) in product(scale.batches, _FILTERS.items()):
        yield f"sampler, batch {rows}, {name}", partial(sampler, rows, *filters)


def _compare(
    ours: float, baseline: float, baseline_name: str, target: float | None = None
) -> list[Figure]:
    return [
        Figure("time_us", 1e6 * ours, "{:.0f} µs"),
        Figure("speedup", baseline / ours, f"{{:.2f}} times {baseline_name} speed", min=target),
    ]
