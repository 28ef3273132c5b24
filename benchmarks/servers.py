"""Runs a server on loopback for the length of a benchmark."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
import psutil

_START_TIMEOUT_S = 600


class Server(NamedTuple):
    url: str
    process: psutil.Process
    start_s: float  # from its launch to its first completion

    def memory_mib(self) -> float:
        """The memory of all its processes. Shared pages count once where the OS reports PSS."""
        total = 0
        for process in self.process, *self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
        return total / 2**20


def workers_of(replica_pid: int) -> list[psutil.Process]:
    """A replica's workers: its children, or else the one that `warmroute serve` preloaded."""
    replica = psutil.Process(replica_pid)
    for parent in replica, *replica.parents()[1:2]:  # the command is the raylet's parent
        if workers := [child for child in parent.children() if _is_worker(child)]:
            return workers
    return []


def _is_worker(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "replica.worker" in process.cmdline()
    return False


def warmroute(model: str, *flags: str) -> list[str]:
    """The command line that serves `model`."""
    return [sys.executable, "-m", "serve_app", "serve", model, *flags]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def serving(command: Sequence[str], key: str | None = None) -> Iterator[Server]:
    """Start a server and wait until it is ready. It must take `--port`, and exit on SIGTERM.

    It gets `key` as WARMROUTE_API_KEY.
    """
    port = free_port()
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    # One client for all attempts, since making one takes the server's processor time.
    with tempfile.TemporaryFile("a+") as log, httpx.Client(base_url=url, trust_env=False) as client:
        client.headers.update({"authorization": f"Bearer {key}"} if key else {})
        env = os.environ | ({"WARMROUTE_API_KEY": key} if key else {})
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=env)
        try:
            while not is_ready(client):
                if process.poll() is not None or time.monotonic() - began > _START_TIMEOUT_S:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield Server(url, psutil.Process(process.pid), time.monotonic() - began)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def is_ready(client: httpx.Client) -> bool:
    body = {"prompt": "Hello", "max_tokens": 1}
    with suppress(httpx.HTTPError):
        return client.post("/v1/completions", json=body).is_success
    return False
