"""The workloads `flood` and `weights`: fair shares, beside the same server with no tenants."""

import asyncio
import hashlib
import json
import math
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rows import Row
from benchmarks.servers import serving
from replica.engine.policies.service import OUTPUT_COST

_WEIGHTS = {"light": 1, "flood": 1, "a": 3, "b": 1}
_LIGHT_TOKENS, _LIGHT_RATE = (64, 8), 1.2
_FLOOD_FACTOR = 10
_CLIENTS = 200  # that saturate a server
_TOKEN_IDS = range(4, 256)  # which any vocabulary has


class Options(NamedTuple):
    tokens: tuple[int, int]  # of a heavy tenant's prompts and answers, each varied by half
    seconds: float  # that are measured, after a warm-up of half as long
    retrying_clients: int = 0  # the flood is so many clients that retry a 429 at once


@dataclass
class _Tenant:
    """Its clients, on bare sockets, since they share the server's cores."""

    url: httpx.URL
    key: str
    tokens: tuple[int, int]
    rng: Random
    varies: bool = True
    counts: Counter[str] = field(default_factory=Counter)
    first_token_s: list[float] = field(default_factory=list)

    async def arrivals(self, rate: float, seed: float) -> None:
        """Poisson arrivals, which do not retry. Equal seeds give equal times, with new prompts."""
        times = Random(seed)
        async with asyncio.TaskGroup() as tasks:
            due = time.monotonic()
            while True:
                due += times.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(self._send())

    async def clients(self, count: int, retry_s: float = 1.0) -> None:
        async def client() -> None:
            await asyncio.sleep(self.rng.random())
            while True:
                await asyncio.sleep(0 if await self._send() else retry_s)

        await asyncio.gather(*(client() for _ in range(count)))

    async def _send(self) -> bool:
        """Return whether it was served."""
        scales = [self.rng.uniform(0.5, 1.5) if self.varies else 1 for _ in self.tokens]
        length, output = (max(1, round(n * s)) for n, s in zip(self.tokens, scales, strict=True))
        content = {"prompt": self.rng.choices(_TOKEN_IDS, k=length), "max_tokens": output}
        content |= dict.fromkeys(("stream", "ignore_eos", "return_token_ids"), True)
        body, sent_at = json.dumps(content).encode(), time.monotonic()
        head = f"POST /v1/completions HTTP/1.0\r\nauthorization: Bearer {self.key}\r\n"
        reader, writer = await asyncio.open_connection(self.url.host, self.url.port)
        with closing(writer):
            writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
            self.counts["sent"] += 1
            if (status := (await reader.readline())[9:12].decode()) != "200":
                self.counts[status] += 1
                return False
            async for line in reader:
                for choice in (
                    json.loads(line[6:]).get("choices", ()) if line[:7] == b"data: {" else ()
                ):
                    self.counts["generated"] += len(tokens := choice.get("token_ids") or ())
                    if tokens and length:
                        self.first_token_s.append(time.monotonic() - sent_at)
                        self.counts["prefilled"] += length
                        length = 0
        return True


class _Run:
    """One server, and the tenants that are measured on it together."""

    def __init__(self, url: str, keys: dict[str, str], options: Options, rng: Random) -> None:
        self._url, self._keys, self._options, self._rng = url, keys, options, rng
        self._tenants: list[_Tenant] = []

    def tenant(self, name: str) -> _Tenant:
        tokens = _LIGHT_TOKENS if name == "light" else self._options.tokens
        rng = Random(self._rng.random())
        self._tenants.append(
            _Tenant(httpx.URL(self._url), self._keys[name], tokens, rng, varies=name != "light")
        )
        return self._tenants[-1]

    def measure(self, seconds: float, *traffic: Coroutine[Any, Any, None]) -> Row:
        """Run the traffic of the tenants made since the last call."""
        return asyncio.run(self._measure(seconds, traffic))

    async def _measure(self, seconds: float, traffic: Sequence[Coroutine[Any, Any, None]]) -> Row:
        tenants, self._tenants = self._tenants, []
        headers = {"authorization": f"Bearer {self._keys['']}"}
        async with (
            httpx.AsyncClient(
                base_url=self._url, headers=headers, timeout=60, trust_env=False
            ) as client,
            asyncio.TaskGroup() as group,
        ):
            tasks = [group.create_task(coroutine) for coroutine in traffic]
            await asyncio.sleep(seconds / 2)
            before, began = await _step_totals(client), time.monotonic()
            for tenant in tenants:
                tenant.counts, tenant.first_token_s = Counter(), []
            await asyncio.sleep(seconds)
            steps, elapsed_s = await _step_totals(client) - before, time.monotonic() - began
            for task in tasks:
                task.cancel()
        tokens = sum(t.counts["prefilled"] + t.counts["generated"] for t in tenants)
        step_ms = 1000 * steps["step_seconds"] / max(1, steps["steps"])
        busy = steps["step_seconds"] / elapsed_s
        return {"step_ms": step_ms, "worker_busy": busy, "tokens_per_s": tokens / elapsed_s}


async def _step_totals(client: httpx.AsyncClient) -> Counter[str]:
    totals: dict[str, Any] = {"steps": 0, "step_seconds": 0}
    text = (await client.get("/metrics")).raise_for_status().text
    for family in text_string_to_metric_families(text):
        if (name := family.name.removeprefix("warmroute_")) in totals:
            totals[name] = sum(sample.value for sample in family.samples)
    return Counter(totals)


@contextmanager
def _started(
    command: list[str], has_tenants: bool, options: Options, rng: Random
) -> Iterator[_Run]:
    """Without tenants, all share the operator's key."""
    operator = secrets.token_hex(16)
    keys = {name: secrets.token_hex(16) if has_tenants else operator for name in _WEIGHTS}
    entries = [
        {"name": name, "key_sha256": hashlib.sha256(keys[name].encode()).hexdigest(), "weight": w}
        for name, w in _WEIGHTS.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tenants.yaml")).write_text(json.dumps(entries))
        with serving([*command, *[f"--tenants-file={path}"] * has_tenants], operator) as server:
            yield _Run(server.url, keys | {"": operator}, options, rng)


def flood(command: list[str], options: Options, rng: Random) -> Iterator[Row]:
    """A light tenant alone, and beside ten times the requests that the server can take.

    Its requests come at the same times in each run, since its own bursts make its slowest ones.
    """
    light_seed, flood_seed = rng.random(), rng.random()

    def measure(name: str, run: _Run, seconds: float, *heavy: Coroutine[Any, Any, None]) -> Row:
        light = run.tenant("light")
        figures = run.measure(seconds, light.arrivals(_LIGHT_RATE, light_seed), *heavy)
        p50, p99 = np.percentile(light.first_token_s or [math.inf], [50, 99], method="higher")
        return {
            "run": name,
            "light_sent": light.counts["sent"],
            "light_429": light.counts["429"],
            "answered": len(light.first_token_s),
            "first_token_p50_ms": 1000 * p50,
            "first_token_p99_ms": 1000 * p99,
        } | figures

    def flooding(run: _Run) -> Coroutine[Any, Any, None]:
        heavy, clients = run.tenant("flood"), options.retrying_clients
        return heavy.clients(clients, retry_s=0) if clients else heavy.arrivals(rate, flood_seed)

    with _started(command, True, options, rng) as run:
        yield measure("alone", run, options.seconds)
        capacity = run.measure(options.seconds / 4, run.tenant("flood").clients(_CLIENTS // 4))
        rate = _FLOOD_FACTOR * max(1.0, float(capacity["tokens_per_s"])) / sum(options.tokens)
        yield measure("fair shares", run, options.seconds, flooding(run))
    with _started(command, False, options, rng) as run:
        yield measure("no tenants", run, options.seconds, flooding(run))


def weights(command: list[str], options: Options, rng: Random) -> Iterator[Row]:
    """Two tenants saturate the server. The one with 3 times the weight has half the clients."""
    for name, has_tenants in ("fair shares", True), ("no tenants", False):
        with _started(command, has_tenants, options, rng) as run:
            a, b = run.tenant("a"), run.tenant("b")
            figures = run.measure(options.seconds, a.clients(_CLIENTS), b.clients(2 * _CLIENTS))
        service = [t.counts["prefilled"] + OUTPUT_COST * t.counts["generated"] for t in (a, b)]
        yield {"run": name, "service_ratio": service[0] / max(1, service[1]), **figures}


SCENARIOS = {"flood": flood, "weights": weights}
