"""How the engine's time and memory grow with the requests and with their length.

The worker computes nothing, so this is hashing, scheduling and the cache alone.
"""

import argparse
import time
import tracemalloc
from random import Random

from benchmarks.idle_worker import IdleWorker
from replica.engine.core import Engine
from replica.input_processor import make_request
from replica.model_config.spec import ModelSpec, resolve
from replica.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=800)


def run(arguments: argparse.Namespace) -> None:
    spec = resolve(Settings(model=arguments.model))
    count, length = arguments.requests, arguments.tokens
    print(f"{'requests':>9}{'tokens':>8}{'seconds':>9}{'ratio':>7}{'peak MiB':>10}{'ratio':>7}")
    base = None
    for size in (count, length), (10 * count, length), (count, 10 * length):
        seconds = min(_drain(spec, *size) for _ in range(3))
        tracemalloc.start()
        _drain(spec, *size)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        base = base or (seconds, peak)
        figures = f"{seconds:9.2f}{seconds / base[0]:7.1f}{peak:10.0f}{peak / base[1]:7.1f}"
        print(f"{size[0]:9}{size[1]:8}{figures}")


def _drain(spec: ModelSpec, count: int, length: int) -> float:
    """Return the seconds to finish `count` requests that all arrive at once.

    They belong to 8 tenants, and a tenant's requests share the first half of the prompt.
    """
    rng, worker = Random(0), IdleWorker(spec)
    tenants = [list(rng.randbytes(length // 2)) for _ in range(8)]
    prompts = [tenants[n % 8] + list(rng.randbytes(length // 2)) for n in range(count)]
    engine, started = Engine(spec, worker.info, time.monotonic), time.perf_counter()
    for number, prompt in enumerate(prompts):
        options = {"max_tokens": 8 + number % 48, "ignore_eos": True}
        engine.add_request(make_request(spec, str(number), prompt, options))
    while step := engine.schedule():
        engine.update_from_output(worker.execute(step))
    return time.perf_counter() - started
