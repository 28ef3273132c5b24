"""The `simulate` command: its options, and each policy's results as a table, JSON or a plot."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks.simulate import baselines, report, search, traces
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.replay import OURS, TARGET_ATTAINMENT, Replay, Setup
from benchmarks.simulate.traces import BLOCK, Arrival, TraceError
from replica.errors import SetupError

_POLICIES = OURS, *baselines.NAMES


def _positive(kind: type) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    convert.__name__ = kind.__name__  # for argparse's message
    return convert


def _policies(text: str) -> list[str]:
    names, known = text.split(","), (*_POLICIES, *baselines.VARIANTS)
    if text != "all" and not {*names} <= {*known}:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
    return [*_POLICIES] if text == "all" else names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", help="A file in Mooncake's format, or a generated one: tenants or hot-tenant.")
    add("--replicas", type=_positive(int), default=8, help="Default: 8.")
    add("--speed", type=_positive(float), default=1.0, help="Speeds the trace up. Default: 1.")
    add(
        "--policy",
        type=_policies,
        action="extend",
        nargs="+",
        metavar="NAME",
        help=f"Default: {', '.join(_POLICIES)}.",
    )
    add("--host-cache-gb", type=float, default=0.0, help="For each replica. Default: 0.")
    add("--eviction-policy", choices=["reuse", "lru"], default="reuse")
    add("--no-peer-copies", action="store_true", help=f"Only {OURS} makes them.")
    add("--half", choices=["first", "second"], help="Replay half of the trace's requests.")
    add("--capacity", action="store_true", help="Also find the largest speed at which 90%% pass.")
    add("--plan", action="store_true", help="Also find the fewest replicas at which 90%% pass.")
    add("--autoscale", action="store_true", help="Scale between 1 and --replicas.")
    add("--json", action="store_true", help="Print one JSON object.")
    add("--plot", type=Path, nargs="?", const=Path("simulation.png"), metavar="FILE")
    hardware = parser.add_argument_group("hardware", Hardware.__doc__)
    for f in fields(Hardware):
        flag, kind = f"--{f.name.replace('_', '-')}", _positive(type(f.default))
        hardware.add_argument(flag, type=kind, default=f.default, metavar=f"{f.default:g}")


def run(arguments: argparse.Namespace) -> None:
    try:
        if arguments.plot and not arguments.plot.parent.is_dir():
            raise SetupError(f"--plot: there is no folder {arguments.plot.parent}")
        if arguments.kv_tokens < BLOCK:
            raise SetupError(f"--kv-tokens must be at least {BLOCK}")
        trace = traces.load(arguments.trace)
        middle = len(trace) // 2
        halves = {"first": trace[: max(1, middle)], "second": trace[middle:], None: trace}
        chosen = [name for names in arguments.policy or [_POLICIES] for name in names]
        results = {
            policy: _simulate(traces.from_zero(halves[arguments.half]), policy, arguments)
            for policy in dict.fromkeys(chosen)
        }
    except (TraceError, SetupError) as error:
        sys.exit(f"simulate: {error}")
    print(json.dumps(results) if arguments.json else report.table(results))
    if arguments.plot:
        report.plot(results, f"{Path(arguments.trace).stem}, simulated", arguments.plot)


def _simulate(
    trace: Sequence[Arrival], policy: str, arguments: argparse.Namespace
) -> dict[str, float | None]:
    hardware = Hardware(**{f.name: getattr(arguments, f.name) for f in fields(Hardware)})
    settings = {name: getattr(arguments, name) for name in ("host_cache_gb", "eviction_policy")}
    settings["enable_peer_copies"] = not arguments.no_peer_copies
    setup = Setup(
        policy=policy,
        replicas=arguments.replicas,
        speed=arguments.speed,
        hardware=hardware,
        settings=settings,
        autoscale=arguments.autoscale,
    )

    def replay(tried: Setup, stop_early: bool = False) -> dict[str, float]:
        name = f"{policy}, {tried.replicas} replicas at {tried.speed:.3g}x"
        with tqdm(total=len(trace), desc=name, unit="request", leave=False, mininterval=1) as bar:
            return Replay(trace, tried).run(bar.update, stop_early)

    def passes(tried: Setup) -> bool:
        figures = first if tried == setup else replay(tried, stop_early=True)
        return figures["slo_attainment"] >= TARGET_ATTAINMENT

    first = replay(setup)
    result: dict[str, float | None] = {**first}
    if arguments.capacity:
        result["capacity"] = search.capacity(passes, setup)
    if arguments.plan:
        result["replicas_needed"] = search.fewest_replicas(passes, setup)
    return result
