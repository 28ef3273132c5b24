"""Checks and times the engine as a replica runs it: `AsyncEngine` with a worker process."""

import atexit
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.checks.engine_checks import check_logprobs, reference_driver
from benchmarks.gpu.process_driver import ProcessDriver
from benchmarks.gpu.results import Checks, Figure
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed import workloads
from benchmarks.gpu.speed.timing import copy_bandwidth


def checks(scale: Scale, device: torch.device) -> Checks:
    running: dict[str, ProcessDriver] = {}  # one at a time, since each takes most of the card
    bandwidth = partial(copy_bandwidth, scale.copy_bytes, scale.repeats, device)

    def stop() -> None:
        if running:
            running.popitem()[1].close()

    def driver_for(config: dict[str, Any], settings: dict[str, Any]) -> ProcessDriver:
        if (key := repr((config, settings))) not in running:
            stop()
            bandwidth()  # while memory is free
            torch.cuda.empty_cache()
            running[key] = ProcessDriver(config, **settings)
            atexit.register(stop)
        return running[key]

    speed_driver = partial(driver_for, scale.model, scale.settings)

    def check() -> list[Figure]:
        driver = driver_for(scale.checked_model, scale.checked_settings)
        reference = reference_driver(scale.checked_model, scale.checked_settings, device)
        return check_logprobs(driver, reference, scale.checked_tokens)

    def step(batch: int) -> list[Figure]:
        return workloads.decode_step(speed_driver(), scale, batch, workloads.SAMPLED, bandwidth())

    def idle(batch: int) -> list[Figure]:
        return workloads.decode_idle(speed_driver(), scale, batch)

    yield "worker process, cold and cached", check
    yield "worker process, start-up", lambda: workloads.start_up(speed_driver())
    for batch in scale.batches:
        name = f"worker process, decode step, batch {batch}, sampled with default drafts"
        yield name, partial(step, batch)
    yield (
        f"worker process, {scale.chat[0]} chat requests",
        lambda: workloads.chat(speed_driver(), scale),
    )
    # These come last, because the profiler stays attached to the worker.
    for batch in scale.batches:
        yield f"worker process, idle time in decode steps, batch {batch}", partial(idle, batch)
    name = "worker process, idle time in chat requests"
    yield name, lambda: workloads.chat_idle(speed_driver(), scale)
