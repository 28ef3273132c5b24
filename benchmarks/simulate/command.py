"""The `simulate` command: its options, and each policy's results as a table, JSON or a plot."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from benchmarks.rows import print_rows
from benchmarks.sessions import SessionError, holds_sessions, read_sessions
from benchmarks.simulate import baselines, report, search, tenants, traces
from benchmarks.simulate.cluster.hardware import Hardware
from benchmarks.simulate.replay import OURS, TARGET_ATTAINMENT, Replay, Setup
from benchmarks.simulate.traces import BLOCK, Arrival, TraceError
from replica.errors import SetupError

_POLICIES = OURS, *baselines.NAMES
_T = TypeVar("_T")


def _positive(kind: type, or_zero: bool = False) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf and not (or_zero and value == 0):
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
    add(
        "trace",
        help="A file in Mooncake's format, a folder or a tar archive of agents' sessions, or a "
        "generated trace: tenants or hot-tenant. flood and weights measure fair shares.",
    )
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
    add("--kv-store-gb", type=_positive(float), help="For the fleet. Default: no store.")
    add("--admission-timeout-s", type=float, default=90.0, help=f"Only {OURS} holds requests.")
    add("--eviction-policy", choices=["reuse", "lru"], default="reuse")
    add("--no-peer-copies", action="store_true", help=f"Only {OURS} makes them.")
    add("--half", choices=["first", "second"], help="Replay half of the requests or sessions.")
    add("--capacity", action="store_true", help="Also find the largest speed at which 90%% pass.")
    add("--plan", action="store_true", help="Also find the fewest replicas at which 90%% pass.")
    add("--autoscale", action="store_true", help="Scale between 1 and --replicas.")
    add("--load", nargs="+", choices=tenants.SHAPES, help="For flood and weights. Default: all.")
    add("--json", action="store_true", help="Print one JSON object.")
    add("--plot", type=Path, nargs="?", const=Path("simulation.png"), metavar="FILE")
    add = parser.add_argument_group(
        "sessions", "They start at random. At --speed 1, as many in an hour as there are."
    ).add_argument
    add("--hours", type=_positive(float), default=1.0, help="For which they start. Default: 1.")
    add("--seed", type=int, default=0, help="Of their order and their starts.")
    add("--max-turns", type=_positive(int), default=40, help="Default: 40.")
    add("--max-prompt-tokens", type=_positive(int), default=128_000, help="Default: 128000.")
    hardware = parser.add_argument_group("hardware", Hardware.__doc__)
    for f in fields(Hardware):
        flag, kind = f"--{f.name.replace('_', '-')}", _positive(type(f.default), not f.default)
        hardware.add_argument(flag, type=kind, default=f.default, metavar=f"{f.default:g}")


def run(arguments: argparse.Namespace) -> None:
    try:
        if arguments.plot and not arguments.plot.parent.is_dir():
            raise SetupError(f"--plot: there is no folder {arguments.plot.parent}")
        if arguments.kv_tokens < BLOCK:
            raise SetupError(f"--kv-tokens must be at least {BLOCK}")
        if arguments.trace in tenants.SCENARIOS and not Path(arguments.trace).exists():
            rows = tenants.run(arguments.trace, _setup(OURS, arguments), arguments.load)
            if arguments.json:
                print(json.dumps([*rows]))
            else:
                print_rows(rows)
            return
        workload = _workload(arguments)
        chosen = [name for names in arguments.policy or [_POLICIES] for name in names]
        results = {
            policy: _simulate(workload, policy, arguments) for policy in dict.fromkeys(chosen)
        }
    except (TraceError, SessionError, SetupError) as error:
        sys.exit(f"simulate: {error}")
    print(json.dumps(results) if arguments.json else report.table(results))
    if arguments.plot:
        report.plot(results, f"{Path(arguments.trace).stem}, simulated", arguments.plot)


class _Workload(NamedTuple):
    trace_for: Callable[[float], Sequence[Arrival]]  # the requests to replay at a speed
    sessions_per_hour: int = 0  # at a speed of 1


def _workload(arguments: argparse.Namespace) -> _Workload:
    def half_of(items: Sequence[_T]) -> Sequence[_T]:
        middle = len(items) // 2
        halves = {"first": items[: max(1, middle)], "second": items[middle:], None: items}
        return halves[arguments.half]

    if not holds_sessions(path := Path(arguments.trace)):
        trace = traces.from_zero(half_of(traces.load(arguments.trace)))
        return _Workload(lambda _: trace)
    sessions = half_of(read_sessions(path, arguments.max_turns, arguments.max_prompt_tokens))
    # A replay divides only the times of their starts, so more of them fill the same hours.
    return _Workload(
        lambda speed: traces.of_sessions(sessions, arguments.hours * speed, arguments.seed),
        len(sessions),
    )


def _setup(policy: str, arguments: argparse.Namespace) -> Setup:
    hardware = Hardware(**{f.name: getattr(arguments, f.name) for f in fields(Hardware)})
    names = "host_cache_gb", "eviction_policy", "admission_timeout_s"
    settings = {name: getattr(arguments, name) for name in names}
    settings["enable_peer_copies"] = not arguments.no_peer_copies
    if arguments.kv_store_gb:
        settings |= {"kv_store": "simulated", "kv_store_gb": arguments.kv_store_gb}
    return Setup(
        policy=policy,
        replicas=arguments.replicas,
        speed=arguments.speed,
        hardware=hardware,
        settings=settings,
        autoscale=arguments.autoscale,
    )


def _simulate(
    workload: _Workload, policy: str, arguments: argparse.Namespace
) -> dict[str, float | None]:
    setup = _setup(policy, arguments)
    setup.settings["queue_timeout_s"] = sys.float_info.max  # a late request only misses its SLO

    def replay(tried: Setup, stop_early: bool = False) -> dict[str, float]:
        trace = workload.trace_for(tried.speed)
        name = f"{policy}, {tried.replicas} replicas at {tried.speed:.3g}x"
        with tqdm(total=len(trace), desc=name, unit="request", leave=False, mininterval=1) as bar:
            return Replay(trace, tried).run(bar.update, stop_early)

    def passes(tried: Setup) -> bool:
        figures = first if tried == setup else replay(tried, stop_early=True)
        return figures["slo_attainment"] >= TARGET_ATTAINMENT

    first = replay(setup)
    result: dict[str, float | None] = {**first}
    if arguments.capacity:
        result["capacity"] = capacity = search.capacity(passes, setup)
        if workload.sessions_per_hour:
            result["sessions_per_hour"] = capacity * workload.sessions_per_hour
    if arguments.plan:
        result["replicas_needed"] = search.fewest_replicas(passes, setup)
    return result
