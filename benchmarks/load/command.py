"""The `load` command: runs the same workloads against each target, which is a server to compare.

The targets' order is reversed on every other repeat, so that none always goes first.
"""

import argparse
import asyncio
import json
import math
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

from benchmarks.load import recorded, report, tenants
from benchmarks.load.agent_sessions import agent_workload
from benchmarks.load.client import drive
from benchmarks.load.workloads import NAMED, Workload, following
from benchmarks.rows import print_rows
from benchmarks.servers import Server, serving
from benchmarks.sessions import Session, SessionError, read_sessions

_NAME = re.compile(r"([\w. +-]+): (.*)", re.DOTALL)
_REQUESTS = 32
_ROUNDS = (
    4  # of sessions at a concurrency, so that the emptying at the end is a small part of a run
)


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
    named = {**NAMED, **tenants.SCENARIOS}
    described = " ".join(f"{name}: {make.__doc__}" for name, make in named.items())
    add("--workload", nargs="+", choices=named, default=[], metavar="NAME", help=described)
    add("--sharegpt", type=Path, metavar="FILE")
    add("--trace", type=Path, metavar="FILE", help="A Mooncake trace, sent at its own times.")
    add("--sessions", type=Path, metavar="PATH", help="Agent sessions: a folder or a tar archive.")
    add(
        "--requests",
        type=count,
        help=f"Requests, chats or sessions to take from a file. Default: {_REQUESTS}, or "
        f"{_ROUNDS} sessions for each of --concurrency.",
    )
    add("--shrink", type=count, default=32, help="Divides recorded lengths. Default: 32.")
    add("--speed", type=number, default=1.0, help="Divides recorded times.")
    add("--max-turns", type=count, default=40, help="Of each session. Default: 40.")
    add(
        "--max-prompt-tokens",
        type=count,
        default=128_000,
        help="A session ends before a longer prompt, as recorded. Default: 128000.",
    )
    add("--max-think-s", type=number, default=300.0, help="As recorded. Default: 300.")
    add("--first-token-ms", type=number, default=2000.0, help="The objective. Default: 2000.")
    add("--inter-token-ms", type=number, default=200.0, help="The objective. Default: 200.")
    arrivals = parser.add_mutually_exclusive_group()
    arrivals.add_argument(
        "--concurrency",
        type=count,
        nargs="+",
        help="Chats or sessions at once. Each number is a run. Default: the workload's own.",
    )
    arrivals.add_argument("--rate", type=number, help="Poisson arrivals in a second.")
    add("--repeats", type=count, default=3)
    add("--seed", type=int, help="Default: new prompts on every run.")
    add("--model", help="Default: the first that a server lists. OPENAI_API_KEY gives the key.")
    add("--json", type=Path, metavar="FILE")
    add("--plot", type=Path, metavar="FILE")
    add = parser.add_argument_group(
        "flood and weights", "They run one --serve command once with tenants, and once without."
    ).add_argument
    add(
        "--heavy-tokens",
        type=count,
        nargs=2,
        default=(128, 32),
        metavar=("PROMPT", "OUTPUT"),
        help="Of a heavy tenant's requests. Default: 128 32.",
    )
    add("--seconds", type=number, default=30.0, help="After half as many to warm up. Default: 30.")
    add(
        "--retrying-clients",
        type=count,
        default=0,
        help="Flood with so many clients that retry a 429 at once, and not at a fixed rate.",
    )


def run(arguments: argparse.Namespace) -> None:
    targets = _parse_targets(arguments.targets or ["http://127.0.0.1:8000"])
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            sys.exit(f"{path.parent} is not a folder")
    if tenants.SCENARIOS.keys() & arguments.workload:
        return _run_tenants(arguments, [*targets.values()])
    results: report.Results = defaultdict(lambda: {name: [] for name in targets})
    rng, sessions = Random(arguments.seed), _read_sessions(arguments)
    objective = report.Objective(arguments.first_token_ms, arguments.inter_token_ms)
    levels = dict.fromkeys(arguments.concurrency or [None])
    for repeat in range(arguments.repeats):
        workloads = {
            _name_at(name, level, len(levels)): workload
            for level in levels
            for name, workload in _build_workloads(arguments, sessions, level, rng).items()
        }
        for name in list(targets)[:: -1 if repeat % 2 else 1]:
            print(f"repeat {repeat + 1}: {name}", file=sys.stderr)
            with _connect(targets[name]) as (url, server):
                for workload_name, workload in workloads.items():
                    try:
                        replies, seconds = asyncio.run(drive(url, workload, arguments.model))
                    except httpx.HTTPError as error:
                        sys.exit(f"{url} lists no model: {error}")
                    figures = report.summarize(replies, seconds, objective)
                    if server:
                        figures |= {"start_s": server.start_s, "memory_mib": server.memory_mib()}
                    results[workload_name][name].append(figures)
    print(report.table(results))
    if sessions and arguments.concurrency:
        names = {level: _name_at("sessions", level, len(levels)) for level in arguments.concurrency}
        print(report.sessions_carried(results, names))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.plot:
        report.plot(results, arguments.plot)


def _run_tenants(arguments: argparse.Namespace, targets: list[str]) -> None:
    if len(targets) > 1 or _is_url(targets[0]) or NAMED.keys() & arguments.workload:
        sys.exit("flood and weights take one --serve command, and no other workload")
    options = tenants.Options(arguments.heavy_tokens, arguments.seconds, arguments.retrying_clients)
    command, rng = shlex.split(targets[0]), Random(arguments.seed)
    rows = print_rows(
        row for name in arguments.workload for row in tenants.SCENARIOS[name](command, options, rng)
    )
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))


def _is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def _positive(kind: Callable[[str], float], given: str) -> float:
    if not 0 < (value := kind(given)) < math.inf:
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
    if _is_url(target):
        yield target, None
    else:
        with serving(shlex.split(target)) as server:
            yield server.url, server


def _read_sessions(arguments: argparse.Namespace) -> list[Session]:
    if not arguments.sessions:
        return []
    try:
        return read_sessions(arguments.sessions, arguments.max_turns, arguments.max_prompt_tokens)
    except SessionError as error:
        sys.exit(str(error))


def _name_at(workload: str, concurrency: int | None, levels: int) -> str:
    return f"{workload} x{concurrency}" if levels > 1 else workload


def _build_workloads(
    arguments: argparse.Namespace, sessions: list[Session], concurrency: int | None, rng: Random
) -> dict[str, Workload]:
    count = arguments.requests or _REQUESTS
    chosen = {name: NAMED[name](rng) for name in arguments.workload}
    if arguments.sharegpt:
        chosen["sharegpt"] = recorded.sharegpt(arguments.sharegpt, count, rng)
    if arguments.trace:
        scale = count, arguments.shrink, arguments.speed
        chosen["trace"] = recorded.mooncake(arguments.trace, *scale, rng)
    if sessions:
        if concurrency and not arguments.requests:
            count = _ROUNDS * concurrency
        if concurrency and count < concurrency:
            sys.exit(f"--concurrency {concurrency} needs as many sessions: raise --requests")
        times = arguments.speed, arguments.max_think_s
        chosen["sessions"] = agent_workload(sessions, count, arguments.shrink, *times, rng)
    chosen = chosen or {name: NAMED[name](rng) for name in ("shared", "warm", "unshared")}
    if ("shared", "warm") in pairwise(chosen):  # then `shared` is the warm-up for `warm`
        chosen["warm"] = following(rng, chosen["shared"])
    for name, workload in chosen.items():
        if arguments.rate:
            arrivals = accumulate(iter(partial(rng.expovariate, arguments.rate), None))
            chats = [chat._replace(at=next(arrivals)) for chat in workload.chats]
            timed = [session._replace(at=next(arrivals)) for session in workload.sessions]
            chosen[name] = replace(workload, chats=chats, sessions=timed, concurrency=None)
        elif concurrency:
            chosen[name] = replace(workload, concurrency=concurrency)
    return chosen
