"""Mixed requests while replicas are killed and the fleet grows and shrinks."""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any

import httpx
import psutil

from benchmarks.drill.requests import Answer, ask, check, good_bodies, send_any
from benchmarks.servers import Server, serving, warmroute

_FLEET = "--min-replicas=1 --max-replicas=2 --max-gateways=1 --scale-down-delay-s=3"
_ENGINE = "--device=cpu --cpu-threads=1 --max-num-seqs=16 --kv-cache-tokens=1024"
_CLIENTS, _PATIENCE_S = 24, 180
_LEVEL = 1.1  # memory may end this much above where it stood after the first wave


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000, help="At least this many.")
    parser.add_argument("--kills", type=int, default=10, help="At least this many.")
    parser.add_argument("--waves", type=int, default=4, help="Of load, with a lull after each.")
    parser.add_argument("--streams", type=int, default=500, help="Opened at once, at the end.")


def run(arguments: argparse.Namespace) -> None:
    with serving(warmroute(arguments.model, *_FLEET.split(), *_ENGINE.split())) as server:
        faults = asyncio.run(_drill(server, arguments))
    print("FAILED: " + "; ".join(faults) if faults else "passed")
    sys.exit(bool(faults))


class _Drill:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self.client, self.chance = client, random.Random(0)
        self.cases: list[tuple[dict[str, Any], Answer]] = []
        self.outcomes: Counter[str] = Counter()
        self.kills = self.leaked = 0
        self.sizes = [1]  # of the fleet, before and after each lull

    async def replicas(self) -> list[dict[str, Any]]:
        listed = (await self.client.get("/fleet")).raise_for_status().json()["replicas"]
        return [replica for replica in listed if psutil.pid_exists(replica["pid"])]

    async def until(
        self, condition: Callable[[list[dict[str, Any]]], bool], seconds: float = _PATIENCE_S
    ) -> list[dict[str, Any]]:
        """Return the replicas, once they meet the condition or the time is up."""
        deadline = time.monotonic() + seconds
        while not condition(replicas := await self.replicas()) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return replicas

    async def send_until(self, done: Callable[[], bool]) -> None:
        while not done():
            outcome = await send_any(self.client, *self.chance.choice(self.cases), self.chance)
            self.outcomes[outcome] += 1

    async def kill_until(self, kills: int) -> None:
        """Kill busy replicas and workers in turn. End with the fleet at its full size."""
        while len(replicas := await self.until(lambda r: len(r) == 2 and all(map(_busy, r)))) > 1:
            if self.kills >= kills:
                return
            victim = psutil.Process(self.chance.choice(replicas)["pid"])
            (victim.children()[0] if self.kills % 2 else victim).kill()
            self.kills += 1
            await self.until(lambda replicas: len(replicas) < 2)

    async def wave(self, requests: int, kills: int) -> None:
        killing = asyncio.create_task(self.kill_until(kills))

        def done() -> bool:
            return killing.done() and self.outcomes.total() >= requests

        await asyncio.gather(killing, *(self.send_until(done) for _ in range(_CLIENTS)))
        self.sizes.append(len(await self.count_leaks()))
        # One client goes on, so that a replica is removed while there are answers to lose.
        shrinking = asyncio.create_task(self.until(lambda replicas: len(replicas) == 1))
        while not shrinking.done():
            self.outcomes[await check(self.client, *self.chance.choice(self.cases), True)] += 1
            await asyncio.sleep(1)
        self.sizes.append(len(await self.count_leaks()))

    async def count_leaks(self) -> list[dict[str, Any]]:
        replicas = await self.until(lambda replicas: not any(map(_busy, replicas)), 10)
        self.leaked += sum(replica["blocks"]["in_use"] for replica in replicas)
        return replicas


async def _drill(server: Server, arguments: argparse.Namespace) -> list[str]:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=server.url, limits=limits, timeout=2 * _PATIENCE_S, trust_env=False
    ) as client:
        drill, memory = _Drill(client), []
        drill.cases = [(body, await ask(client, body, False)) for body in good_bodies(32)]
        for wave in range(1, arguments.waves + 1):
            share = wave / arguments.waves
            await drill.wave(round(share * arguments.requests), round(share * arguments.kills))
            await asyncio.sleep(5)  # for the removed replica's process to end
            memory.append(server.memory_mib())
            print(
                f"wave {wave}: {drill.outcomes.total()} requests, {drill.kills} kills", flush=True
            )
        cases = drill.chance.choices(drill.cases, k=arguments.streams)
        flood = Counter(await asyncio.gather(*(check(client, *case, True) for case in cases)))
        await drill.count_leaks()
        metrics = (await client.get("/metrics")).text

    resumed = metrics.partition("\nwarmroute_resumed_streams_total ")[2].split()[0]
    sizes = [size for size, _ in groupby(drill.sizes)]
    print(f"requests       {drill.outcomes.total()}: {_listed(drill.outcomes)}")
    print(f"kills          {drill.kills}, after which {float(resumed):.0f} answers were resumed")
    print(f"replicas       {', '.join(map(str, sizes))}")
    print(f"leaked blocks  {drill.leaked}")
    print(f"memory, MiB    {', '.join(f'{mib:.0f}' for mib in memory)} (after each wave)")
    print(f"streams        {arguments.streams} at once: {_listed(flood)}")
    faults = {
        "too few kills": drill.kills < arguments.kills,
        "the fleet did not grow and shrink": not any(a > b for a, b in pairwise(sizes)),
        "blocks leaked": drill.leaked > 0,
        "memory grew": memory[-1] > _LEVEL * memory[0],
    }
    outcomes = [outcome for outcome in drill.outcomes + flood if outcome[0].isupper()]
    return outcomes + [fault for fault, found in faults.items() if found]


def _busy(replica: dict[str, Any]) -> bool:
    return bool(replica["running"] or replica["waiting"] or replica["blocks"]["in_use"])


def _listed(outcomes: Counter[str]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
