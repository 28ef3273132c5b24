"""Times the whole engine with its worker in the same process, as `replica.LLM` runs it.

With dummy weights, greedy output repeats itself more than any real model's, so it shows the most
that speculation can gain. Sampled output hardly repeats, so it shows speculation's overhead.
"""

import gc
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.driver import Driver, dummy_spec
from benchmarks.gpu.results import Checks, Figure
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed import workloads
from benchmarks.gpu.speed.timing import copy_bandwidth
from benchmarks.gpu.speed.workloads import GREEDY, SAMPLED


def checks(scale: Scale, device: torch.device) -> Checks:
    loaded: dict[bool, Driver] = {}  # one at a time, since each takes most of the card
    bandwidth = partial(copy_bandwidth, scale.copy_bytes, scale.repeats, device)

    def fresh_driver(awq: bool = False, speculate: bool = True) -> Driver:
        """A driver with a new engine and an empty cache.

        The worker is reused: it proposes drafts only if the engine schedules room for them.
        """
        if awq not in loaded:
            loaded.clear()
            gc.collect()
            bandwidth()  # while memory is free
            config = scale.awq_model if awq else scale.model
            loaded[awq] = Driver(dummy_spec(config, **scale.settings))
        driver = loaded[awq]
        spec = driver.spec
        if not speculate:
            spec = replace(spec, settings=replace(spec.settings, speculative_tokens=0))
        driver.reset_engine(spec)
        return driver

    def step(
        batch: int, options: dict[str, Any], speculate: bool, awq: bool = False
    ) -> list[Figure]:
        driver, target = fresh_driver(awq, speculate), None if speculate else 1.3
        return workloads.decode_step(driver, scale, batch, options, bandwidth(), target)

    def idle(batch: int) -> list[Figure]:
        return workloads.decode_idle(fresh_driver(), scale, batch)

    for batch in scale.batches:
        yield f"AWQ decode step, batch {batch}, greedy", partial(step, batch, GREEDY, False, True)
    yield "engine start-up", lambda: workloads.start_up(fresh_driver())
    for batch in scale.batches:
        name = f"decode step, batch {batch}"
        yield f"{name}, greedy without drafts", partial(step, batch, GREEDY, False)
        yield f"{name}, greedy with default drafts", partial(step, batch, GREEDY, True)
        yield f"{name}, sampled with default drafts", partial(step, batch, SAMPLED, True)
    yield f"{scale.chat[0]} chat requests", lambda: workloads.chat(fresh_driver(), scale)
    name = f"a prompt of {scale.long_prompt} tokens, first and repeated"
    yield name, lambda: workloads.repeated_prompt(fresh_driver(), scale.long_prompt)
    # These come last, because the profiler stays attached to the process.
    for batch in scale.batches:
        yield f"idle time in decode steps, batch {batch}", partial(idle, batch)
    yield "idle time in chat requests", lambda: workloads.chat_idle(fresh_driver(), scale)
