"""The `drill` command: sends waves of traffic while replicas are killed, added and removed.

Every output must equal the one that the same request got before the first wave.
"""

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

from benchmarks.drill import fairness
from benchmarks.drill.requests import Choices, complete, send_and_compare, send_random, valid_bodies
from benchmarks.servers import Server, serving, warmroute, workers_of

_FLEET = "--min-replicas=1 --max-replicas=2 --max-gateways=1 --scale-down-delay-s=3"
_ENGINE = "--device=cpu --cpu-threads=1 --max-num-seqs=16 --kv-cache-tokens=1024"
_CLIENTS, _TIMEOUT_S = 24, 180
_MAX_MEMORY_GROWTH = 1.1  # from the end of the first wave to the end of the last


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000, help="At least this many.")
    parser.add_argument("--kills", type=int, default=10, help="At least this many.")
    parser.add_argument("--waves", type=int, default=4, help="Of load, with a lull after each.")
    parser.add_argument("--streams", type=int, default=500, help="Opened at once, at the end.")
    parser.add_argument(
        "--fairness",
        nargs="?",
        const="",
        metavar="CASE",
        help="Send heavy requests in place of faults: all cases, or those with CASE in their name.",
    )
    parser.add_argument("--standalone", action="store_true", help="With --fairness: use no Ray.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.fairness is not None:
        failures = fairness.run(arguments.model, arguments.standalone, arguments.fairness)
    else:
        with serving(warmroute(arguments.model, *_FLEET.split(), *_ENGINE.split())) as server:
            failures = asyncio.run(_drill(server, arguments))
    print("FAILED: " + "; ".join(failures) if failures else "passed")
    sys.exit(bool(failures))


class _Drill:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self.client, self.rng = client, random.Random(0)
        self.cases: list[tuple[dict[str, Any], Choices]] = []
        self.outcomes: Counter[str] = Counter()
        self.kills = self.leaked = 0
        self.sizes = [1]  # the replica count, before and after each idle period

    async def replicas(self) -> list[dict[str, Any]]:
        listed = (await self.client.get("/fleet")).raise_for_status().json()["replicas"]
        return [replica for replica in listed if psutil.pid_exists(replica["pid"])]

    async def wait_until(
        self, condition: Callable[[list[dict[str, Any]]], bool], seconds: float = _TIMEOUT_S
    ) -> list[dict[str, Any]]:
        """Return the replicas, once they meet the condition or the time is up."""
        deadline = time.monotonic() + seconds
        while not condition(replicas := await self.replicas()) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return replicas

    async def send_until(self, done: Callable[[], bool]) -> None:
        while not done():
            outcome = await send_random(self.client, *self.rng.choice(self.cases), self.rng)
            self.outcomes[outcome] += 1

    async def kill_until(self, kills: int) -> None:
        """Kill busy replicas and their workers alternately. Return with both replicas running."""
        while (
            len(replicas := await self.wait_until(lambda r: len(r) == 2 and all(map(_busy, r)))) > 1
        ):
            if self.kills >= kills:
                return
            victim = psutil.Process(self.rng.choice(replicas)["pid"])
            (workers_of(victim.pid)[0] if self.kills % 2 else victim).kill()
            self.kills += 1
            await self.wait_until(lambda replicas: len(replicas) < 2)

    async def wave(self, requests: int, kills: int) -> None:
        """Send load until these totals of requests and kills are reached, then scale down."""
        killing = asyncio.create_task(self.kill_until(kills))

        def done() -> bool:
            return killing.done() and self.outcomes.total() >= requests

        await asyncio.gather(killing, *(self.send_until(done) for _ in range(_CLIENTS)))
        self.sizes.append(len(await self.count_leaks()))
        # One client goes on, so that a replica is removed while requests are in flight.
        shrinking = asyncio.create_task(self.wait_until(lambda replicas: len(replicas) == 1))
        while not shrinking.done():
            self.outcomes[
                await send_and_compare(self.client, *self.rng.choice(self.cases), True)
            ] += 1
            await asyncio.sleep(1)
        self.sizes.append(len(await self.count_leaks()))

    async def count_leaks(self) -> list[dict[str, Any]]:
        """Count the KV blocks that are still in use once idle. Return the replicas."""
        replicas = await self.wait_until(lambda replicas: not any(map(_busy, replicas)), 10)
        self.leaked += sum(replica["blocks"]["in_use"] for replica in replicas)
        return replicas


async def _drill(server: Server, arguments: argparse.Namespace) -> list[str]:
    """Run the drill and print its report. Return what failed."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=server.url, limits=limits, timeout=2 * _TIMEOUT_S, trust_env=False
    ) as client:
        drill, memory = _Drill(client), []
        drill.cases = [(body, await complete(client, body, False)) for body in valid_bodies(32)]
        for wave in range(1, arguments.waves + 1):
            share = wave / arguments.waves
            await drill.wave(round(share * arguments.requests), round(share * arguments.kills))
            await asyncio.sleep(5)  # for the removed replica's process to end
            memory.append(server.memory_mib())
            print(
                f"wave {wave}: {drill.outcomes.total()} requests, {drill.kills} kills", flush=True
            )
        cases = drill.rng.choices(drill.cases, k=arguments.streams)
        flood = Counter(
            await asyncio.gather(*(send_and_compare(client, *case, True) for case in cases))
        )
        await drill.count_leaks()
        metrics = (await client.get("/metrics")).text

    resumed = metrics.partition("\nwarmroute_resumed_streams_total ")[2].split()[0]
    sizes = [size for size, _ in groupby(drill.sizes)]
    print(f"requests       {drill.outcomes.total()}: {_format_counts(drill.outcomes)}")
    print(f"kills          {drill.kills}, after which {float(resumed):.0f} answers were resumed")
    print(f"replicas       {', '.join(map(str, sizes))}")
    print(f"leaked blocks  {drill.leaked}")
    print(f"memory, MiB    {', '.join(f'{mib:.0f}' for mib in memory)} (after each wave)")
    print(f"streams        {arguments.streams} at once: {_format_counts(flood)}")
    failures = {
        "too few kills": drill.kills < arguments.kills,
        "the fleet did not grow and shrink": not any(a > b for a, b in pairwise(sizes)),
        "blocks leaked": drill.leaked > 0,
        "memory grew": memory[-1] > _MAX_MEMORY_GROWTH * memory[0],
    }
    outcomes = [outcome for outcome in drill.outcomes + flood if outcome[0].isupper()]
    return outcomes + [failure for failure, found in failures.items() if found]


def _busy(replica: dict[str, Any]) -> bool:
    return bool(replica["running"] or replica["waiting"] or replica["blocks"]["in_use"])


def _format_counts(outcomes: Counter[str]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
