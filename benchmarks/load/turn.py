"""The time of an agent's turn whose history is cached, in front of a worker that computes nothing.

Each of a few sessions sends a conversation, then the same with one more call and its result, and
then another turn in which an earlier result has been edited. Only the last two are measured.
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks.idle_worker import IdleWorker
from benchmarks.load.agent_chat import APIS, Api, Step, steps
from benchmarks.load.idle_fleet import idle_fleet
from benchmarks.servers import free_port, is_ready
from replica.model_config.spec import ModelSpec, resolve
from replica.protocol.steps import SchedulerOutput, decode_step, encode
from replica.settings import Settings

_MIN_STEP_TOKENS = 150
_EDITED = -3  # the step whose result is changed
_SETTLE_S = 0.05  # for what a gateway does after its reply, which counts toward its time


class _Figures(NamedTuple):
    wall_ms: float  # the median
    gateway_ms: float  # the mean of its processor time
    reason: str  # the last reply's, for its cache miss


class _Worker(IdleWorker):
    """Its steps are encoded and decoded, as on their way to a worker's process."""

    def send(self, step: SchedulerOutput) -> None:
        super().send(decode_step(encode(step)))

    async def load(self, spec: ModelSpec) -> None:
        pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000, 60_000, 100_000])
    parser.add_argument("--api", choices=APIS, nargs="+", default=[*APIS])
    parser.add_argument("--sessions", type=int, default=8)
    parser.add_argument(
        "--standalone", action="store_true", help="The gateway's time then includes the engine's."
    )


def run(arguments: argparse.Namespace) -> None:
    spec, port = resolve(Settings(model=arguments.model, device="cpu")), free_port()
    spec = replace(spec, max_length=2 * max(arguments.tokens) + 4096)  # no model has to attend
    serving = _standalone if arguments.standalone else _on_ray
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120)
    with serving(spec, port) as gateway, client:
        while not is_ready(client):
            if gateway.status() == psutil.STATUS_ZOMBIE:
                raise SystemExit("The server did not start.")
            time.sleep(0.2)
        histories = dict(_history(client, tokens) for tokens in arguments.tokens)
        print("| API | Tokens | Turn, ms | Gateway, ms | Edited, ms | Gateway, ms | Reasons |")
        print("| --- " * 7 + "|")
        for name in arguments.api:
            for tokens, history in histories.items():
                salts = [f"{name} {tokens} {number}" for number in range(arguments.sessions)]
                warm, edited = _measure(client, gateway, APIS[name], history, salts)
                times = " | ".join(f"{ms:.1f}" for ms in (*warm[:2], *edited[:2]))
                print(f"| {name} | {tokens:,} | {times} | {warm.reason}, {edited.reason} |")


def _history(client: httpx.Client, tokens: int) -> tuple[int, list[Step]]:
    """The fewest steps that make a prompt of so many tokens, with its length, and one step more."""
    every = list(islice(steps(), tokens // _MIN_STEP_TOKENS + 3))

    def length(count: int) -> int:
        reply = client.post("/tokenize", json=APIS["chat"].body(every[:count]))
        return int(reply.raise_for_status().json()["count"])

    count = bisect_left(range(len(every) - 1), tokens, lo=2, key=length)
    return length(count), every[: count + 1]


def _measure(
    client: httpx.Client, gateway: psutil.Process, api: Api, history: list[Step], salts: list[str]
) -> tuple[_Figures, _Figures]:
    def send(history: Sequence[Step]) -> _Figures:
        bodies = [json.dumps(api.body(history) | {"cache_salt": salt}).encode() for salt in salts]
        walls, before = [], sum(gateway.cpu_times()[:2])
        for body in bodies:
            began = time.perf_counter()
            reply = client.post(api.path, content=body).raise_for_status()
            walls.append(time.perf_counter() - began)
            time.sleep(_SETTLE_S)
        gateway_s = (sum(gateway.cpu_times()[:2]) - before) / len(bodies)
        return _Figures(1000 * median(walls), 1000 * gateway_s, reply.json()["cache"]["reason"])

    edited = list(history)
    edited[_EDITED] = history[_EDITED]._replace(result="[This result was cleared to save room.]")
    send(history[:-2])
    return send(history[:-1]), send(edited)


@contextmanager
def _on_ray(spec: ModelSpec, port: int) -> Iterator[psutil.Process]:
    with idle_fleet(spec, port, _Worker):
        processes = psutil.Process().children(recursive=True)
        yield next(p for p in processes if ":Gateway" in " ".join(p.cmdline()))


@contextmanager
def _standalone(spec: ModelSpec, port: int) -> Iterator[psutil.Process]:
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(spec, port))
    server.start()
    try:
        yield psutil.Process(server.pid)
    finally:
        server.terminate()
        server.join()


def _serve(spec: ModelSpec, port: int) -> None:
    from serve_app.http.auth import KeyDigests
    from serve_app.standalone import serve_standalone

    worker: Any = _Worker(spec)
    asyncio.run(serve_standalone(spec, worker, KeyDigests(), "127.0.0.1", port, lambda _: None))
