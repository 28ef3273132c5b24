"""Times the engine on other published shapes, weight formats and KV types."""

import gc
import math
from functools import partial
from typing import Any

import torch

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

    for name in scale.variants:
        yield f"{name}, start-up", partial(start_up, name)
        for batch in scale.variant_batches:
            yield f"{name}, decode step, batch {batch}", partial(step, name, batch)
        yield f"{name}, prefill of {scale.prefill} tokens", partial(prefill, name)


def _load(config: Config, settings: dict[str, Any], device: torch.device) -> Driver:
    room = _MAX_WEIGHTS_SHARE * torch.cuda.get_device_properties(device).total_memory
    spec = dummy_spec(config, speculative_tokens=0, **settings)
    if weight_bytes(spec.architecture, math.inf) > room:
        return _load(with_layers(config, config["num_hidden_layers"] // 2), settings, device)
    return Driver(spec)
