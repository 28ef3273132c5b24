"""The `load` command: runs the same workloads against each target, which is a server to compare.

The targets' order is reversed on every other repeat, so that none always goes first.
"""

import argparse
import asyncio
import json
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random

import httpx

from benchmarks.load import recorded, report
from benchmarks.load.client import drive
from benchmarks.load.workloads import NAMED, Workload, following
from benchmarks.servers import Server, serving

_NAME = re.compile(r"([\w. +-]+): (.*)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count, number = parser.add_argument, partial(_positive, int), partial(_positive, float)
    add(
        "--url",
        dest="targets",
        action="append",
        metavar="URL",
        help="A running server. Repeat it for a peer.",
    )
    add(
        "--serve",
        dest="targets",
        action="append",
        metavar="COMMAND",
        help="A server that takes --port. It runs only during its own turns, so that it takes no "
        "time from the others. A URL or a command may begin with 'NAME: '.",
    )
    described = " ".join(f"{name}: {make.__doc__}" for name, make in NAMED.items())
    add("--workload", nargs="+", choices=NAMED, default=[], metavar="NAME", help=described)
    add("--sharegpt", type=Path, metavar="FILE")
    add("--trace", type=Path, metavar="FILE", help="A Mooncake trace, sent at its own times.")
    add("--requests", type=count, default=32, help="To take from a file. Default: 32.")
    add("--shrink", type=count, default=32, help="Divides a trace's lengths. Default: 32.")
    add("--speed", type=number, default=1.0, help="Divides a trace's times.")
    arrivals = parser.add_mutually_exclusive_group()
    arrivals.add_argument("--concurrency", type=count, help="Default: the workload's own.")
    arrivals.add_argument("--rate", type=number, help="Poisson arrivals in a second.")
    add("--repeats", type=count, default=3)
    add("--seed", type=int, help="Default: new prompts on every run.")
    add("--model", help="Default: the first that a server lists. OPENAI_API_KEY gives the key.")
    add("--json", type=Path, metavar="FILE")
    add("--plot", type=Path, metavar="FILE")


def run(arguments: argparse.Namespace) -> None:
    targets = _parse_targets(arguments.targets or ["http://127.0.0.1:8000"])
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            sys.exit(f"{path.parent} is not a folder")
    results: report.Results = defaultdict(lambda: {name: [] for name in targets})
    rng = Random(arguments.seed)
    for repeat in range(arguments.repeats):
        workloads = _build_workloads(arguments, rng)
        for name in list(targets)[:: -1 if repeat % 2 else 1]:
            print(f"repeat {repeat + 1}: {name}", file=sys.stderr)
            with _connect(targets[name]) as (url, server):
                for workload_name, workload in workloads.items():
                    try:
                        figures = report.summarize(
                            *asyncio.run(drive(url, workload, arguments.model))
                        )
                    except httpx.HTTPError as error:
                        sys.exit(f"{url} lists no model: {error}")
                    if server:
                        figures |= {"start_s": server.start_s, "memory_mib": server.memory_mib()}
                    results[workload_name][name].append(figures)
    print(report.table(results))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.plot:
        report.plot(results, arguments.plot)


def _positive(kind: Callable[[str], float], given: str) -> float:
    if not (value := kind(given)) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return value


def _parse_targets(targets: list[str]) -> dict[str, str]:
    """Map each target's name to its URL or command. The `NAME: ` before it is optional."""
    pairs = [(match[1], match[2]) if (match := _NAME.fullmatch(s)) else (s, s) for s in targets]
    if len(named := dict(pairs)) < len(targets):
        sys.exit("two sides have the same name")
    return named


@contextmanager
def _connect(target: str) -> Iterator[tuple[str, Server | None]]:
    """Yield the target's URL, and its `Server` if the target is a command that had to be run."""
    if target.startswith(("http://", "https://")):
        yield target, None
    else:
        with serving(shlex.split(target)) as server:
            yield server.url, server


def _build_workloads(arguments: argparse.Namespace, rng: Random) -> dict[str, Workload]:
    chosen = {name: NAMED[name](rng) for name in arguments.workload}
    if arguments.sharegpt:
        chosen["sharegpt"] = recorded.sharegpt(arguments.sharegpt, arguments.requests, rng)
    if arguments.trace:
        scale = arguments.requests, arguments.shrink, arguments.speed
        chosen["trace"] = recorded.mooncake(arguments.trace, *scale, rng)
    chosen = chosen or {name: NAMED[name](rng) for name in ("shared", "warm", "unshared")}
    if ("shared", "warm") in pairwise(chosen):  # then `shared` is the warm-up for `warm`
        chosen["warm"] = following(rng, chosen["shared"])
    for name, workload in chosen.items():
        if arguments.rate:
            times = accumulate(rng.expovariate(arguments.rate) for _ in workload.chats)
            timed = [chat._replace(at=at) for chat, at in zip(workload.chats, times, strict=True)]
            chosen[name] = replace(workload, chats=timed, concurrency=None)
        elif arguments.concurrency:
            chosen[name] = replace(workload, concurrency=arguments.concurrency)
    return chosen
