"""The whole engine, with its worker in the same process, as `replica.LLM` has it.

Greedy dummy weights repeat themselves as no model does, so their drafts show the most that drafts
can gain. Sampled ones hardly repeat, so theirs show what drafts cost.
"""

import gc
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.results import Figure, Jobs
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed import workloads
from benchmarks.gpu.speed.timing import copy_bandwidth
from benchmarks.gpu.speed.workloads import GREEDY, SAMPLED
from replica.engine.core import Engine


def jobs(scale: Scale, device: torch.device) -> Jobs:
    loaded: dict[bool, Driver] = {}  # one at a time, since each takes most of the card
    bandwidth = partial(copy_bandwidth, scale.copy_bytes, scale.repeats, device)

    def started(awq: bool = False, drafts: bool = True) -> Driver:
        """A new engine, with an empty cache. The worker drafts only if its engine leaves room."""
        if awq not in loaded:
            loaded.clear()
            gc.collect()
            bandwidth()  # while memory is free
            config = scale.awq_model if awq else scale.model
            loaded[awq] = Driver(dummy_spec(config, **scale.settings))
        driver = loaded[awq]
        spec = driver.spec
        if not drafts:
            spec = replace(spec, settings=replace(spec.settings, speculative_tokens=0))
        driver.engine = Engine(spec, driver.worker.info, time.monotonic)
        return driver

    def step(batch: int, options: dict[str, Any], drafts: bool, awq: bool = False) -> list[Figure]:
        driver, target = started(awq, drafts), None if drafts else 1.3
        return workloads.decode_step(driver, scale, batch, options, bandwidth(), target)

    def idle(batch: int) -> list[Figure]:
        return workloads.decode_idle(started(), scale, batch)

    for batch in scale.batches:
        yield f"AWQ decode step, batch {batch}, greedy", partial(step, batch, GREEDY, False, True)
    yield "engine start-up", lambda: workloads.start_up(started())
    for batch in scale.batches:
        name = f"decode step, batch {batch}"
        yield f"{name}, greedy without drafts", partial(step, batch, GREEDY, False)
        yield f"{name}, greedy with default drafts", partial(step, batch, GREEDY, True)
        yield f"{name}, sampled with default drafts", partial(step, batch, SAMPLED, True)
    yield f"{scale.chat[0]} chat requests", lambda: workloads.chat(started(), scale)
    name = f"a prompt of {scale.long_prompt} tokens, first and repeated"
    yield name, lambda: workloads.repeated_prompt(started(), scale.long_prompt)
    # These come last, because the profiler stays attached to the process.
    for batch in scale.batches:
        yield f"idle time in decode steps, batch {batch}", partial(idle, batch)
    yield "idle time in chat requests", lambda: workloads.chat_idle(started(), scale)
