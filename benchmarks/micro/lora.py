"""A batch of different LoRA adapters, beside the base model on an engine that has none.

The two engines take turns step by step, so that a change in the machine's load reaches both.
"""

import argparse
from dataclasses import replace
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from benchmarks.gpu.adapters import (
    ALL_LINEAR,
    PREFILL_TOKENS,
    decode_speeds,
    prefill_speeds,
    save_adapters,
)
from benchmarks.gpu.driver import Driver
from benchmarks.micro.engine import add_common_arguments
from replica.model_config.spec import resolve
from replica.settings import Settings

_ADAPTERS = 8
_KINDS = {
    "rank 16 on all linear layers": (16, ALL_LINEAR),
    "rank 8 on q and v": (8, ("q_proj", "v_proj")),
}
# Each with its sequences, which take the adapters in turn, and its steps for each repeat.
_MEASURES = {
    "decode 1": (decode_speeds, 1, 12),
    "decode 8": (decode_speeds, 8, 12),
    "decode 32": (decode_speeds, 32, 6),
    f"prefill 8 x {PREFILL_TOKENS}": (prefill_speeds, 8, 2),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("--quantization", choices=["int8"])


def run(arguments: argparse.Namespace) -> None:
    settings = Settings(
        model=arguments.model,
        device="cpu",
        cpu_threads=arguments.threads,
        cpu_compute_dtype=arguments.cpu_compute_dtype,
        quantization=arguments.quantization,
        kv_cache_tokens=8192,
        speculative_tokens=0,
        max_step_ms=1e6,
    )
    base = Driver(resolve(settings))
    print(f"{settings.model}, {base.worker.info.hardware}, the median step (and the quartiles)")
    for kind, (rank, targets) in _KINDS.items():
        with TemporaryDirectory() as folder:
            modules = save_adapters(folder, base.spec.architecture, [rank] * _ADAPTERS, targets)
            adapted = Driver(resolve(replace(settings, lora_modules=modules)))
            names = [adapter.name for adapter in adapted.spec.adapters]
            for driver, models in (base, [None] * _ADAPTERS), (adapted, names):
                next(prefill_speeds(driver, models, 1))  # loads the adapters, and sizes the buffers
        print(f"{_ADAPTERS} adapters of {kind}, in tokens/s:")
        for row, (speeds, count, steps) in _MEASURES.items():
            mixed, steps = [names[n % _ADAPTERS] for n in range(count)], steps * arguments.repeats
            sides = speeds(base, [None] * count, steps), speeds(adapted, mixed, steps)
            pairs = [*zip(*sides, strict=True)]
            plain, speed = map(median, zip(*pairs, strict=True))
            low, ratio, high = quantiles(ours / theirs for theirs, ours in pairs)
            line = f"  {row:15} base {plain:6.4g} | adapters {speed:6.4g}, ratio {ratio:.2f}"
            print(f"{line} ({low:.2f} to {high:.2f})", flush=True)
