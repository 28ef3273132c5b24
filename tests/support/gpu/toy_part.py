"""A card and checks for `python -m benchmarks gpu` that import no torch, and fail in every way."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu.results import Candidate, Figure, Skipped
from benchmarks.gpu.trace import trace_path


class Card:
    scale = device = None

    def __init__(self, tiny, stack):
        note_process(os.getpid())

    def open(self):
        return {"card": "toy", "torch": "1", "triton": "2"}

    def run(self, check):
        return check()


def note_process(pid):
    with Path(os.environ["TOY_PROCESSES"]).open("a") as file:
        print(pid, file=file)


def start_worker():
    note_process(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)


def measure():
    print("a library's chatter")
    trace_path().write_text("a trace")
    return [Figure("pid", os.getpid(), "{}"), Figure("share", 0.5, "{:.0%} of peak", min=0.86)]


def mismatch():
    assert [1] == [2]


def skip():
    raise Skipped("too small")


def crash():
    start_worker()
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    start_worker()
    time.sleep(60)


def checks(scale, device):
    yield "first measure", measure
    yield "skip", skip
    yield "second measure", measure
    yield "mismatch", mismatch
    yield "third measure", measure
    yield "crash", crash
    yield "exit", lambda: os._exit(0)
    yield "tile 1", lambda: Candidate("TABLE", "'case'", "1", True, 3.0)
    yield "tile 2", lambda: Candidate("TABLE", "'case'", "2", False, 2.0)
    yield "tile 3", lambda: Candidate("TABLE", "'case'", "3", False, 4.0)
    yield "hang", hang
    yield "last check", lambda: None
