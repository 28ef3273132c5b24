"""The child process in which checks run. It serves the supervisor's calls, one at a time."""

import faulthandler
import importlib
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.gpu.results import Check, Skipped


class CheckRunner:
    """The methods that the supervisor calls.

    A part is a module with `checks(scale, device)`. `card` names a module like `card.py`.
    """

    def __init__(self, card: str, tiny: bool, stack: ExitStack) -> None:
        self._card = importlib.import_module(card).Card(tiny, stack)
        self._versions: Any = None
        self._checks: dict[str, dict[str, Check]] = {}

    def open(self) -> Any:
        self._versions = self._versions or self._card.open()
        return self._versions

    def names(self, part: str) -> list[str]:
        if part not in self._checks:
            checks = [*importlib.import_module(part).checks(self._card.scale, self._card.device)]
            assert len(dict(checks)) == len(checks), "two checks have the same name"
            self._checks[part] = dict(checks)
        return [*self._checks[part]]

    def run(self, part: str, name: str) -> Any:
        return self._card.run(self._checks[part][name])


def main(descriptor: str, card: str, scale: str) -> None:
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # shows where a check hangs
    os.set_inheritable(int(descriptor), False)
    with Connection(int(descriptor)) as supervisor, ExitStack() as stack:
        runner = CheckRunner(card, scale == "tiny", stack)
        while call := supervisor.recv():
            method, *arguments = call
            try:
                supervisor.send(("ok", getattr(runner, method)(*arguments)))
            except Skipped as reason:
                supervisor.send(("skipped", str(reason)))
            except Exception as error:
                traceback.print_exc()
                supervisor.send(("failed", _one_line(error)))


def _one_line(error: Exception) -> str:
    """Describe an error in one line. A bare assertion has no message, so its source is used."""
    message = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or ""
    return f"{type(error).__name__}: {' '.join(message.split()):.300}"


def _exit_with_supervisor() -> None:
    """Kill this process group if the supervisor dies, which closes our standard input."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
