"""A roofline for this CPU: decode against its memory bandwidth, and prefill against its FLOP/s.

A prefill's work is its products with the layers' weights, and those of causal attention. Of a
mixture's weights, a token counts only the router's and those of its own experts.
"""

import argparse
import json
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numba
import numpy as np

from benchmarks.micro import engine, peers
from replica.model_config.architecture import Architecture
from replica.model_config.files import ModelFiles
from replica.model_config.spec import resolve
from replica.settings import Settings
from warmroute_kernels.cpu.simd.target import LANES
from warmroute_kernels.cpu.simd.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.simd.vector import at

_DEPTH, _TILES = 128, 200_000  # one tile's operands fit in L1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine.add_common_arguments(parser)
    parser.add_argument("--prefill", type=int, nargs="+", default=[512], help="Prompts' lengths.")


def run(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _link_with_longer_context(arguments.model, Path(folder), max(arguments.prefill) + 128)
        _measure(folder, arguments)


def _measure(model: str, arguments: argparse.Namespace) -> None:
    threads, repeats = arguments.threads, range(arguments.repeats)
    generate = peers.load_warmroute(model, threads, cpu_compute_dtype=arguments.cpu_compute_dtype)
    arch = resolve(Settings(model=model, device="cpu")).architecture
    layer_weights = _active_layer_weights(arch)
    weight_bytes = 2 * (layer_weights + arch.vocab_size * arch.hidden_size)
    memory = np.ones((threads, (1 << 26) // threads), np.int64)
    operands = np.zeros((threads, 3, _DEPTH * PANEL), np.float32)
    operations = 2 * threads * _TILES * ROWS * PANEL * _DEPTH

    print(f"{arguments.model}, {threads} threads, median of {arguments.repeats}")
    read = memory.nbytes / _shortest_time(_read, memory)
    speed = median(engine.decode_speed(generate, 1) for _ in repeats)
    share = weight_bytes * speed / read
    limit = f"{share:.0%} of {read / 1e9:.1f} GB/s for {weight_bytes / 1e6:.0f} MB of weights"
    print(f"decode, batch 1: {speed:.3g} tokens/s, {limit}")
    for length in arguments.prefill:
        peak = operations / _shortest_time(_multiply, operands)
        speed = median(engine.prefill_speed(generate, length) for _ in repeats)
        # A query meets a key twice, for its score and for its value.
        windows = (w for n, w in enumerate(arch.windows) if n not in arch.linear_layers)
        keys = sum(np.arange(1, length + 1).clip(max=w or length).mean() for w in windows)
        attention = 2 * keys * arch.query_heads * arch.head_size
        share = 2 * (layer_weights + attention) * speed / peak
        limit = f"{share:.0%} of {peak / 1e9:.0f} float32 GFLOP/s"
        mix = f"attention is {attention / (layer_weights + attention):.0%} of the work"
        print(f"prefill, {length} tokens: {speed:.0f} tokens/s, {limit}; {mix}")


def _active_layer_weights(arch: Architecture) -> int:
    """The number of weights that a token multiplies by, in all layers."""
    weights = 0
    for layer in range(len(arch.windows)):
        widths = 3 * arch.active_mlp_size + (arch.experts.count if arch.experts else 0)
        if (linear := arch.linear_attention) and layer in linear.layers:
            weights += linear.multiply_adds(arch.hidden_size)
        else:
            shape = arch.attention_shape(layer)
            heads = arch.query_heads + shape.kv_heads * (layer < arch.num_kv_layers)
            widths += (2 * heads + arch.query_heads * arch.gated_attention) * shape.head_size
        weights += widths * arch.hidden_size
    return weights


def _link_with_longer_context(model: str, folder: Path, length: int) -> None:
    """A model is as fast beyond the context that it was trained for, if not as good."""
    files = ModelFiles(model)
    for path in {*files.weights(), *files.folder.iterdir()} - {files.folder / "config.json"}:
        (folder / path.name).symlink_to(path.resolve())
    config = files.read_json("config.json")
    config["max_position_embeddings"] = max(length, config.get("max_position_embeddings", 0))
    (folder / "config.json").write_text(json.dumps(config))


def _shortest_time(function: Callable[[Any], object], argument: Any) -> float:
    return min(timeit.repeat(lambda: function(argument), number=1, repeat=10))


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
