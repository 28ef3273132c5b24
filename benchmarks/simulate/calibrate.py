"""Compares the simulator with a real run on two CPU replicas.

The cost model is fitted to one worker's steps before the server starts, so it never sees the run.
"""

import argparse
import asyncio
import json
import time
from random import Random
from statistics import median
from typing import Any

import httpx
import numpy as np

from benchmarks.servers import serving, warmroute
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.replay import Replay, Setup
from benchmarks.simulate.traces import BLOCK, Arrival
from replica.model_config.spec import resolve
from replica.protocol.sampling_params import SamplingParams
from replica.protocol.steps import NewRequestData, SchedulerOutput
from replica.settings import Settings
from replica.worker.model_runner import ModelRunner

_KV_TOKENS, _TENANTS = 12 * BLOCK, 8
_SETTINGS: dict[str, Any] = {"cpu_threads": 1, "speculative_tokens": 0, "block_size": BLOCK}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--rate", type=float, default=0.6, help="Requests in a second.")


def run(arguments: argparse.Namespace) -> None:
    trace, hardware = _trace(arguments.requests, arguments.rate), _fit(arguments.model)
    simulated = Replay(trace, Setup(replicas=2, hardware=hardware)).run(lambda: None)
    settings = _SETTINGS | {"device": "cpu", "kv_cache_tokens": _KV_TOKENS, "min_replicas": 2}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with serving(warmroute(arguments.model, *flags)) as server:
        ttft_s, cached = zip(*asyncio.run(_send(server.url, trace)), strict=True)
    real = {
        "hit_rate": sum(cached) / sum(arrival.prompt_tokens for arrival in trace),
        "ttft_mean_s": float(np.mean(ttft_s)),
        "ttft_p99_s": float(np.quantile(ttft_s, 0.99)),
    }
    print(f"{hardware}\n{'':12}{'real':>8}{'simulated':>11}{'error':>8}")
    for key, value in real.items():
        print(f"{key:12}{value:8.3f}{simulated[key]:11.3f}{simulated[key] / value - 1:+8.0%}")


def _trace(requests: int, rate: float) -> list[Arrival]:
    """Poisson arrivals from tenants whose system prompts are two blocks long."""
    rng, now, trace = Random(0), 0.0, []
    for _ in range(requests):
        tenant, length = rng.randrange(_TENANTS), 2 * BLOCK + rng.randrange(20, 200)
        trace.append(Arrival(now, length, rng.randrange(8, 40), [2 * tenant, 2 * tenant + 1]))
        now += rng.expovariate(rate)
    return trace


def _fit(model: str) -> Hardware:
    """Fit the cost model to prefill and decode steps, at positions 0 and 1024."""
    worker = ModelRunner(
        resolve(Settings(model=model, device="cpu", kv_cache_tokens=2048, **_SETTINGS))
    )

    def step_s(position: int, tokens: int) -> float:
        length = position + tokens
        request = NewRequestData(
            slot=0,
            tokens=[9] * length,
            prompt_length=length,
            num_computed_tokens=position,
            num_shared_tokens=0,
            choice=0,
            sampling=SamplingParams(temperature=0),
        )
        step = SchedulerOutput(
            new_requests=[request],
            block_table_updates=[(0, 0, range(4))],
            scheduled_tokens=[(0, tokens)],
        )
        return median(worker.execute(step).seconds for _ in range(9))

    step_s(0, 64)  # warm-up
    early, late, short, long = step_s(0, 64), step_s(1024, 64), step_s(0, 1), step_s(1024, 1)
    return Hardware(
        kv_tokens=_KV_TOKENS,
        token_bytes=worker.info.block_bytes // BLOCK,
        least_step_s=short,
        token_s=early / 64,
        pair_s=max(1e-12, (late - early) / 64 / 1024),
        context_s=max(0.0, (long - short) / 1024),
        peer_bytes_per_s=4e8,
    )


async def _send(url: str, trace: list[Arrival]) -> list[tuple[float, int]]:
    """Send the trace. Return each request's time to first token and its cached tokens."""

    async def send_one(number: int, arrival: Arrival) -> tuple[float, int]:
        prompt = [t for b in arrival.blocks for t in Random(b).choices(range(100, 9000), k=BLOCK)]
        prompt += Random(number).choices(range(100, 9000), k=arrival.prompt_tokens - len(prompt))
        body = {"prompt": prompt, "max_tokens": arrival.output_tokens, "ignore_eos": True}
        options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        await asyncio.sleep(arrival.time)
        began = time.monotonic()
        async with client.stream("POST", "/v1/completions", json=body | options) as response:
            lines = response.raise_for_status().aiter_lines()
            chunks = [(time.monotonic(), line[6:]) async for line in lines if "{" in line]
        usage = json.loads(chunks[-1][1])["usage"]
        return chunks[0][0] - began, usage["prompt_tokens_details"]["cached_tokens"]

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        while len((await client.get("/fleet")).json()["replicas"]) < 2:
            await asyncio.sleep(0.5)
        return await asyncio.gather(*(send_one(*pair) for pair in enumerate(trace, 1000)))
