"""Runs each part in a child process, so that a crash or a hang loses only one check.

The supervisor does not import torch, and so holds no GPU memory. The child is replaced after any
failure, because CUDA errors are sticky, and a failed check may leave requests in an engine.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from benchmarks.gpu.results import Candidate, Figure, Result
from benchmarks.gpu.trace import TRACE_FILE

_ROOT = Path(__file__).parents[2]
_START_TIMEOUT_S = 180  # for imports and CUDA's start-up, apart from any check's timeout
_EXIT_TIMEOUT_S = 10


class CallFailed(Exception):
    """A call to the child raised an exception, or the child crashed or hung."""


class CallSkipped(CallFailed):
    """A call to the child raised `Skipped`."""


class _Child:
    """A process that runs child.py. It leads a process group, which its worker processes join."""

    def __init__(self, card: str, tiny: bool) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="warmroute", ignore_cleanup_errors=True)
        self._connection, child_end = Pipe()
        arguments = str(child_end.fileno()), card, "tiny" if tiny else "full"
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu.child", *arguments],
                cwd=_ROOT,
                env=os.environ | {"TMPDIR": self.folder.name},
                stdin=subprocess.PIPE,
                stdout=sys.stderr,  # standard output is kept for results
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )

    def call(self, timeout_s: float, *call: str) -> Any:
        try:
            self._connection.send(call)
            if not self._connection.poll(timeout_s):
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)  # while it prints its stack
                raise CallFailed(f"it passed the time limit of {timeout_s:g} s")
            status, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise CallFailed(self._cause_of_death()) from None
        if status != "ok":
            raise CallSkipped(value) if status == "skipped" else CallFailed(value)
        return value

    def finish(self) -> None:
        """Let it exit by itself, so that a tool such as compute-sanitizer can write its report."""
        with suppress(ConnectionError, subprocess.TimeoutExpired):
            self._connection.send(None)
            self._process.wait(_EXIT_TIMEOUT_S)

    def kill(self) -> None:
        """Return once the whole group has gone, and its GPU memory is free for the next."""
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        with suppress(ProcessLookupError):
            while time.monotonic() < deadline:  # one that is stuck in a driver may never end
                os.killpg(self._process.pid, signal.SIGKILL)
                time.sleep(0.01)
                self._process.poll()
        self._connection.close()
        if self._process.stdin:
            self._process.stdin.close()
        self.folder.cleanup()

    def _cause_of_death(self) -> str:
        try:
            code = self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return "its process stopped answering"
        if code < 0:
            return f"its process was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"its process exited with status {code}"


class Supervisor:
    """Lists and runs checks in child processes. Close it when done.

    The child that lists the checks is reused to run the first part.
    """

    def __init__(self, card: str, tiny: bool, timeout_s: float, traces: Path | None) -> None:
        self._card, self._tiny, self._timeout_s, self._traces = card, tiny, timeout_s, traces
        self._child: _Child | None = None

    def open(self) -> dict[str, str | None]:
        """Initialize the GPU. Return its name and the libraries' versions."""
        return dict(self._call("open"))

    def names(self, part: str) -> list[str]:
        return list(self._call("names", part))

    def run(self, part: str, names: list[str]) -> Iterator[Result]:
        for name in names:
            result = Result(part.rpartition(".")[2], name)
            try:
                self.open()
                self.names(part)
                self._run_check(part, result)
            except CallFailed as error:  # a GPU that has gone is a failure too
                result.status, result.cause = "failed", str(error)
            yield result
            if result.status == "failed":
                self.close()
        if self._child and names:
            self._child.finish()
            self.close()

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None

    def _call(self, *call: str) -> Any:
        self._child = self._child or _Child(self._card, self._tiny)
        try:
            return self._child.call(_START_TIMEOUT_S, *call)
        except CallFailed:
            self.close()
            raise

    def _run_check(self, part: str, result: Result) -> None:
        assert self._child
        began, trace = time.monotonic(), Path(self._child.folder.name, TRACE_FILE)
        trace.unlink(missing_ok=True)
        try:
            value = self._child.call(self._timeout_s, "run", part, result.name)
        except CallSkipped as reason:
            result.status, result.cause, value = "skipped", str(reason), None
        finally:
            result.seconds = round(time.monotonic() - began, 2)
            if self._traces and trace.exists():
                stem = "-".join(re.findall(r"[a-z0-9]+", result.name.lower()))
                result.trace = str(shutil.move(trace, self._traces / f"{stem}.json.gz"))
        if isinstance(value, Candidate):
            result.candidate, value = value, [Figure("time_us", value.time_us, "{:.1f} µs")]
        result.figures = value or []
