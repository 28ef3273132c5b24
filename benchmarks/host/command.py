"""The `host` command: times each case in this checkout and, alternately, in a baseline."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

_ROOT = Path(__file__).parents[2]
_HOST = Path("benchmarks/host")  # within a checkout


class Case(NamedTuple):
    """A decode batch to time. Keep the fields' names: a baseline's measure.py reads them."""

    batch: int
    own: int = 1000  # prompt tokens that are unique to each sequence
    shared: int = 0  # tokens of the common prefix before those
    options: Mapping[str, Any] = {}


# The stub reuses its logits, which a repetition penalty above 1 would drive to infinity.
_PENALTIES = {"repetition_penalty": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.5}
_CASES = {
    "1": Case(1),
    "64": Case(64),
    "256": Case(256),
    "170, the most lookups": Case(170),
    "256, top-p": Case(256, options={"top_p": 0.9}),
    "256, penalties": Case(256, options=_PENALTIES),
    "256, 2000 tokens shared": Case(256, own=200, shared=2000),
    "64, 30000 tokens shared": Case(64, own=200, shared=30_000),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the figures as one object.")
    parser.add_argument(
        "--baseline", type=_checkout, metavar="FOLDER", help="Another checkout to compare with."
    )
    parser.add_argument("--repeats", type=_positive, default=5)
    parser.add_argument("--steps", type=_positive, default=200, help="In each repeat.")


def run(arguments: argparse.Namespace) -> None:
    checkouts = [_ROOT, *filter(None, [arguments.baseline])]
    figures: dict[str, dict[str, float]] = {}
    with ExitStack() as stack:
        measurers = [
            stack.enter_context(_start_measurer(folder, arguments.steps)) for folder in checkouts
        ]
        for name, case in _CASES.items():
            rounds = [[measure(case) for measure in measurers] for _ in range(arguments.repeats)]
            medians = {"host_ms": median(times[0] for times in rounds)}
            if arguments.baseline:
                medians["baseline_ms"] = median(theirs for _, theirs in rounds)
                medians["ratio"] = median(ours / theirs for ours, theirs in rounds)
            for key, value in medians.items():
                # The plain batch sizes, with default settings, have their own group in the JSON.
                group = key if name.isdigit() else f"other_{key}"
                figures.setdefault(group, {})[name] = round(value, 3)
            if not arguments.json:
                columns = "".join(f"  {key} {value:6.2f}" for key, value in medians.items())
                print(f"batch {name:24}{columns}", flush=True)
    if arguments.json:
        print(json.dumps(figures))


@contextmanager
def _start_measurer(checkout: Path, steps: int) -> Iterator[Callable[[Case], float]]:
    """Start a checkout's own measure.py, and yield a function that times a case in it.

    That script and the stub device use engine internals, which differ between checkouts.
    """
    paths = checkout, checkout / "kernels", checkout / _HOST / "stub_device"
    with subprocess.Popen(
        [sys.executable, "-P", checkout / _HOST / "measure.py"],
        cwd=checkout,  # its worker is started with -m, which looks here first
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:

        def read_line() -> str:
            assert child.stdout
            return child.stdout.readline() or sys.exit(f"The engine of {checkout} has failed.")

        def measure(case: Case) -> float:
            print(json.dumps(case._asdict() | {"steps": steps}), file=child.stdin, flush=True)
            return float(read_line())

        read_line()  # wait for "ready", so that its start-up does not slow the other's steps
        yield measure


def _checkout(text: str) -> Path:
    if not (Path(text) / _HOST / "measure.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of warmroute with {_HOST}")
    return Path(text).resolve()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)
