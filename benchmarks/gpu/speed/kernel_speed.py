"""Times single kernels at the model's shapes: attention, the AWQ matmul and the sampler."""

from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
import triton.testing

from benchmarks.gpu.profiling import profiled, recorded_work
from benchmarks.gpu.results import Checks, Figure
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed import kernel_times
from benchmarks.gpu.speed.kernel_times import AWQ_DTYPE, DTYPE
from benchmarks.gpu.speed.timing import copy_bandwidth, seconds, seconds_each
from benchmarks.gpu.trace import busy_us, trace_path
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import SamplingRow

_FILTERS = {"no filter": (None, 1.0), "top-p": (None, 0.9), "top-k and top-p": (40, 0.9)}


def checks(scale: Scale, device: torch.device) -> Checks:
    heads, repeats = kernel_times.heads_of(scale), scale.repeats
    kernels = partial(GpuKernels, heads, DTYPE, DTYPE, device)

    def random(*shape: int, dtype: torch.dtype = DTYPE) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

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

    def awq(tokens: int) -> list[Figure]:
        plain = 0.0
        for outputs, inputs in kernel_times.mlp_matrices(scale):
            x = random(tokens, inputs, dtype=AWQ_DTYPE)
            weights = (random(outputs, inputs, dtype=AWQ_DTYPE) for _ in range(repeats))
            plain += seconds_each([partial(F.linear, x, weight) for weight in weights])
        return _compare(kernel_times.awq_s(scale, device, tokens), plain, "float16's")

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
    for tokens in *scale.batches, scale.prefill:
        yield f"AWQ matrix products, batch {tokens}", partial(awq, tokens)
    for rows, (name, filters) in product(scale.batches, _FILTERS.items()):
        yield f"sampler, batch {rows}, {name}", partial(sampler, rows, *filters)


def _compare(
    ours: float, baseline: float, baseline_name: str, target: float | None = None
) -> list[Figure]:
    return [
        Figure("time_us", 1e6 * ours, "{:.0f} µs"),
        Figure("speedup", baseline / ours, f"{{:.2f}} times {baseline_name} speed", min=target),
    ]
