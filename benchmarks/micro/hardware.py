"""A roofline for this CPU: decode against its memory bandwidth, and prefill against its FLOP/s.

Only the weights' reads and products are counted, and not attention.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numba
import numpy as np

from benchmarks.micro import engine
from replica.model_config.spec import resolve
from replica.settings import Settings
from warmroute_kernels.cpu.simd.target import LANES
from warmroute_kernels.cpu.simd.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.simd.vector import at

_DEPTH, _TILES = 128, 200_000  # one tile's operands fit in L1

add_arguments = engine.add_arguments


def run(arguments: argparse.Namespace) -> None:
    threads = arguments.threads
    generate = engine.load_warmroute(arguments.model, threads)
    arch = resolve(Settings(model=arguments.model, device="cpu")).architecture
    widths = 2 * (arch.query_heads + arch.kv_heads) * arch.head_size + 3 * arch.mlp_size
    layer_weights = len(arch.windows) * arch.hidden_size * widths
    weights = layer_weights + arch.vocab_size * arch.hidden_size
    memory = np.ones((threads, (1 << 26) // threads), np.int64)
    operands = np.zeros((threads, 3, _DEPTH * PANEL), np.float32)
    operations = 2 * threads * _TILES * ROWS * PANEL * _DEPTH

    def measure() -> tuple[float, ...]:
        read, flops = memory.nbytes / _time(_read, memory), operations / _time(_multiply, operands)
        decode, prefill = engine.decode_speed(generate, 1), engine.prefill_speed(generate)
        read_share = 2 * weights * decode / read  # a decode step reads two bytes for each weight
        flops_share = (
            2 * layer_weights * prefill / flops
        )  # a token multiplies and adds for each weight
        return read, decode, read_share, flops, prefill, flops_share

    _warmup, *rounds = (measure() for _ in range(arguments.repeats + 1))
    read, decode, read_share, flops, prefill, flops_share = map(median, zip(*rounds, strict=True))
    print(f"{arguments.model}, {threads} threads, median of {arguments.repeats}")
    print(f"decode, batch 1: {decode:.0f} tokens/s, {read_share:.0%} of {read / 1e9:.1f} GB/s")
    print(f"prefill: {prefill:.0f} tokens/s, {flops_share:.0%} of {flops / 1e9:.0f} GFLOP/s")


def _time(function: Callable[[Any], object], argument: Any) -> float:
    started = time.perf_counter()
    function(argument)
    return time.perf_counter() - started


@numba.njit(parallel=True)
def _read(memory: Any) -> None:
    """Read all of `memory`, a row on each thread, to measure the peak bandwidth."""
    for thread in numba.prange(len(memory)):
        own, total = memory[thread], 0
        for index in range(len(own)):
            total ^= own[index]
        own[0] = total


@numba.njit(parallel=True)
def _multiply(operands: Any) -> None:
    """Repeat the matmul kernel's tile product in L1, to measure the peak FLOP/s."""
    for thread in numba.prange(len(operands)):
        a, b, c = at(operands[thread, 0], 0), at(operands[thread, 1], 0), at(operands[thread, 2], 0)
        for _ in range(_TILES):
            multiply(ROWS, _DEPTH, (a, _DEPTH), (b, PANEL, LANES), (c, PANEL), True, ((b,), 0))
