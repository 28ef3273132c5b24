"""A batch of different LoRA adapters, beside the base model on an engine that has none."""

import argparse
from dataclasses import replace
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.gpu.adapters import ALL_LINEAR, decode_speed, prefill_speed, save_adapters
from benchmarks.gpu.driver import Driver
from benchmarks.micro.engine import add_common_arguments
from replica.model_config.spec import resolve
from replica.settings import Settings

_ADAPTERS = 8
_KINDS = {
    "rank 16 on all linear layers": (16, ALL_LINEAR),
    "rank 8 on q and v": (8, ("q_proj", "v_proj")),
}
# Each with its number of sequences. They take the adapters in turn.
_MEASURES = {
    "decode 1": (1, partial(decode_speed, steps=16)),
    "decode 8": (8, partial(decode_speed, steps=16)),
    "decode 32": (32, partial(decode_speed, steps=8)),
    "prefill 8 x 64": (8, partial(prefill_speed, length=64)),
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
    base, repeats = Driver(resolve(settings)), arguments.repeats
    print(f"{settings.model}, {base.worker.info.hardware}, median of {repeats} (lowest to highest)")
    for kind, (rank, targets) in _KINDS.items():
        with TemporaryDirectory() as folder:
            modules = save_adapters(folder, base.spec.architecture, [rank] * _ADAPTERS, targets)
            adapted = Driver(resolve(replace(settings, lora_modules=modules)))
            names = [adapter.name for adapter in adapted.spec.adapters]
            for driver, models in (base, [None] * _ADAPTERS), (adapted, names):
                prefill_speed(driver, models, 64)  # loads the adapters, and sizes the buffers
        print(f"{_ADAPTERS} adapters of {kind}, in tokens/s:")
        for row, (count, measure) in _MEASURES.items():
            mixed = [names[n % _ADAPTERS] for n in range(count)]
            rounds = [
                (measure(base, [None] * count), measure(adapted, mixed)) for _ in range(repeats)
            ]
            plain, speed = map(median, zip(*rounds, strict=True))
            ratios = [with_adapters / without for without, with_adapters in rounds]
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(
                f"  {row:15} base {plain:6.4g} | adapters {speed:6.4g}, ratio {spread}", flush=True
            )
