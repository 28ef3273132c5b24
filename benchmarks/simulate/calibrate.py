"""Compares the simulator with a real run on two CPU replicas.

The cost model is fitted to a few probes of the same server, and so never sees the run. They keep
both replicas busy, since the workers share their cores with Ray and the gateway.
"""

import argparse
import asyncio
import json
import time
from itertools import count, islice
from random import Random
from statistics import median
from typing import Any, NamedTuple

import httpx
import numpy as np

from benchmarks.servers import serving, warmroute
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.replay import Replay, Setup
from benchmarks.simulate.traces import BLOCK, Arrival
from replica.model_config.spec import resolve
from replica.settings import Settings

_KV_TOKENS, _TENANTS = 12 * BLOCK, 8
_PROBES, _PROBE_OUTPUT, _SHORT, _LONG = 3, 24, BLOCK // 2, 3 * BLOCK
_new_blocks = count(2 * _TENANTS)
_SETTINGS: dict[str, Any] = {"cpu_threads": 1, "speculative_tokens": 0, "block_size": BLOCK}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--rate", type=float, default=0.6, help="Requests in a second.")


def run(arguments: argparse.Namespace) -> None:
    trace = _trace(arguments.requests, arguments.rate)
    settings = _SETTINGS | {"device": "cpu", "kv_cache_tokens": _KV_TOKENS, "min_replicas": 2}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with serving(warmroute(arguments.model, *flags)) as server:
        _probe(server.url, _SHORT)  # a warm-up, which leaves no block in the caches
        ttft_s, _, cached = zip(*asyncio.run(_send(server.url, trace)), strict=True)
        hardware = _fit(server.url, arguments.model)
    simulated = Replay(trace, Setup(replicas=2, hardware=hardware)).run(lambda: None)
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


def _fit(url: str, model: str) -> Hardware:
    """Fit the cost model to uncached prompts of one token, short ones and long ones."""
    (least_s, _), (short_s, early_step_s), (long_s, late_step_s) = (
        _probe(url, length) for length in (1, _SHORT, _LONG)
    )
    request_s = max(0.0, least_s - early_step_s)
    short_token_s, long_token_s = (short_s - request_s) / _SHORT, (long_s - request_s) / _LONG
    pair_s = max(1e-12, 2 * (long_token_s - short_token_s) / (_LONG - _SHORT))
    token_s = long_token_s - pair_s * _LONG / 2
    context_s = max(0.0, (late_step_s - early_step_s) / (_LONG - _SHORT))
    # A step takes `max_step_ms` either way, so streams leave a prefill that much less of it.
    settings = Settings(model=model, device="cpu")
    mixed_s, _ = _probe(url, _SHORT, beside_streams=True)
    mixed_step_s = settings.max_step_ms / 1000 * (1 - (short_s - request_s) / (mixed_s - request_s))
    shape = resolve(settings).architecture
    return Hardware(
        kv_tokens=_KV_TOKENS,
        token_bytes=4 * len(shape.windows) * shape.kv_heads * shape.head_size,  # in float16
        least_step_s=early_step_s - context_s * _SHORT,
        mixed_step_s=max(0.0, mixed_step_s - token_s),
        request_overhead_s=request_s,
        token_s=token_s,
        pair_s=pair_s,
        context_s=context_s,
        peer_bytes_per_s=4e8,
    )


def _probe(url: str, length: int, beside_streams: bool = False) -> tuple[float, float]:
    """Send new prompts, two at once. Return the time to the first token, and to each later one."""
    replies = []
    for _ in range(_PROBES):
        streams = [Arrival(0, 1, 4 * _PROBE_OUTPUT, [])] * (2 * beside_streams)
        pair = [Arrival(0.2, length, _PROBE_OUTPUT, [*islice(_new_blocks, 4)]) for _ in range(2)]
        replies += asyncio.run(_send(url, pair + streams))[:2]
    decode_s = median(reply.decode_s for reply in replies)
    return median(reply.ttft_s for reply in replies), decode_s / (_PROBE_OUTPUT - 1)


class _Reply(NamedTuple):
    ttft_s: float
    decode_s: float
    cached_tokens: int


async def _send(url: str, trace: list[Arrival]) -> list[_Reply]:
    async def send_one(number: int, arrival: Arrival) -> _Reply:
        prompt = [t for b in arrival.blocks for t in Random(b).choices(range(100, 9000), k=BLOCK)]
        prompt += Random(number).choices(range(100, 9000), k=arrival.prompt_tokens - len(prompt))
        del prompt[arrival.prompt_tokens :]
        body = {"prompt": prompt, "max_tokens": arrival.output_tokens, "ignore_eos": True}
        options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        await asyncio.sleep(arrival.time)
        began = time.monotonic()
        async with client.stream("POST", "/v1/completions", json=body | options) as response:
            lines = response.raise_for_status().aiter_lines()
            chunks = [(time.monotonic(), line[6:]) async for line in lines if "{" in line]
        usage = json.loads(chunks[-1][1])["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return _Reply(chunks[0][0] - began, chunks[-1][0] - chunks[0][0], cached)

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        while len((await client.get("/fleet")).json()["replicas"]) < 2:
            await asyncio.sleep(0.5)
        return await asyncio.gather(*(send_one(*pair) for pair in enumerate(trace, 1000)))
