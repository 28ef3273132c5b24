"""Times the engine on other published shapes, weight formats and KV types, and with LoRA."""

import gc
import math
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.gpu.adapters import decode_speeds, save_adapters
from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.results import Checks, Figure
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.shapes import Config, with_layers
from benchmarks.gpu.speed import workloads
from benchmarks.gpu.speed.roofline import weight_bytes
from benchmarks.gpu.speed.timing import copy_bandwidth

_MAX_WEIGHTS_SHARE = 0.78  # of the card. A larger model's layers are halved until it fits.


def checks(scale: Scale, device: torch.device) -> Checks:
    loaded: dict[str, Driver] = {}  # one at a time, since each takes most of the card
    bandwidth = partial(copy_bandwidth, scale.copy_bytes, scale.repeats, device)

    def fresh_driver(name: str) -> Driver:
        if name not in loaded:
            loaded.clear()
            gc.collect()
            bandwidth()  # while memory is free
            config, settings = scale.variants[name]
            loaded[name] = _load(config, scale.settings | settings, device)
        loaded[name].reset_engine(loaded[name].spec)
        return loaded[name]

    def start_up(name: str) -> list[Figure]:
        driver = fresh_driver(name)
        layers = Figure("layers", len(driver.spec.architecture.windows), "{} layers")
        return [layers, *workloads.start_up(driver)]

    def step(name: str, batch: int) -> list[Figure]:
        return workloads.decode_step(
            fresh_driver(name), scale, batch, workloads.GREEDY, bandwidth()
        )

    def prefill(name: str) -> list[Figure]:
        return workloads.prefill(fresh_driver(name), scale.prefill)

    def adapters() -> list[Figure]:
        loaded.clear()
        return _lora_speed(scale)

    yield "decode steps with LoRA adapters of rank 16", adapters
    for name in scale.variants:
        yield f"{name}, start-up", partial(start_up, name)
        for batch in scale.variant_batches:
            yield f"{name}, decode step, batch {batch}", partial(step, name, batch)
        yield f"{name}, prefill of {scale.prefill} tokens", partial(prefill, name)


def _lora_speed(scale: Scale) -> list[Figure]:
    """Up to eight adapters on all linear layers, beside an engine that has none."""
    batches, settings = scale.variant_batches, scale.settings | {"speculative_tokens": 0}

    def speeds(modules: tuple[str, ...]) -> list[float]:
        gc.collect()  # the engine before
        driver = Driver(dummy_spec(scale.model, lora_modules=modules, **settings))
        models = [str(n % len(modules)) if modules else None for n in range(max(batches))]
        return [median(decode_speeds(driver, models[:n], scale.timed_steps)) for n in batches]

    with TemporaryDirectory() as folder:
        ranks = [16] * min(8, max(batches))
        modules = save_adapters(folder, dummy_spec(scale.model).architecture, ranks)
        return [
            Figure(
                f"ratio_{batch}", ours / base, f"{{:.0%}} of the base's speed at batch {batch}", 0.8
            )
            for batch, base, ours in zip(batches, speeds(()), speeds(modules), strict=True)
        ]


def _load(config: Config, settings: dict[str, Any], device: torch.device) -> Driver:
    room = _MAX_WEIGHTS_SHARE * torch.cuda.get_device_properties(device).total_memory
    spec = dummy_spec(config, speculative_tokens=0, **settings)
    if weight_bytes(spec.architecture, math.inf) > room:
        return _load(with_layers(config, config["num_hidden_layers"] // 2), settings, device)
    return Driver(spec)
