"""Starts the product as a user does, on loopback, and stops it as Ctrl-C does."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import servers
from tests.support.children import ROOT

WARMROUTE = str(Path(sys.executable).with_name("warmroute"))


def _candidate_ports():
    """This xdist worker's share of a range that neither Ray nor the kernel picks from."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ports = range(20_000 + worker, 30_000, workers)
    return iter(random.sample(ports, len(ports)))  # shuffled, for the sake of a second test run


_ports = _candidate_ports()


def free_port():
    """A port that no other call returns, since its server may bind it only seconds later."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def eventually(check, seconds=30):
    """Return the first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.1)
    return result


class Server:
    def __init__(self, process, port, log, key="none"):
        self.process, self.url, self.log = process, f"http://127.0.0.1:{port}", log
        self.port, headers = port, {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"warmroute_{name}" and labels.items() <= sample.labels.items()
        )

    def all_logs(self):
        """What it printed, and every file that Ray has logged to."""
        paths = [self.log, *self.log.parent.glob("ray/session_latest/logs/**/*")]
        return "".join(path.read_text(errors="replace") for path in paths if path.is_file())

    def replicas(self):
        return self.http.get("/fleet").raise_for_status().json()["replicas"]

    def wait_for_replicas(self, count):
        def listed():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(httpx.HTTPError):
                return len(self.replicas()) == count

        eventually(listed, 240)

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log.read_text()
            return "Hello!" in self.log.read_text()  # the last of the lines that say so

        eventually(ready, 240)

    def wait_until_idle(self):
        def busy(replica):
            return replica["running"] or replica["waiting"] or replica["blocks"]["in_use"]

        eventually(lambda: not any(map(busy, self.replicas())))

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def interrupt(self):
        """Press Ctrl-C. Return the processes that outlive the command."""
        started = self.processes()
        os.killpg(self.process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        return [process for process in started if is_alive(process)]


def workers_of(replica):
    return servers.workers_of(replica["pid"])


def worker_of(replica):
    (worker,) = workers_of(replica)
    return worker


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running(command, port, key="none", cwd=ROOT, **env):
    # A short folder of its own: Ray's sockets live there, and it must not join another cluster.
    with tempfile.TemporaryDirectory(
        prefix="wr", dir="/tmp", ignore_cleanup_errors=True
    ) as scratch:
        log = Path(scratch, "output")
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=os.environ | {"RAY_TMPDIR": scratch, "RAY_ADDRESS": "local"} | env,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        server = Server(process, port, log, key)
        try:
            yield server
        finally:
            if process.poll() is None:
                for leftover in server.interrupt():
                    with suppress(psutil.NoSuchProcess):
                        leftover.kill()
                process.kill()
            process.wait()
            print(log.read_text()[-5000:])


@contextmanager
def serve_run(folder, **args):
    """`serve run` with the shipped serve.yaml, on a free port."""
    config, port = yaml.safe_load((ROOT / "serve.yaml").read_text()), free_port()
    config["http_options"]["port"] = port
    config["applications"][0]["args"] |= args
    # As Windows saves it.
    (folder / "serve.yaml").write_text(yaml.safe_dump(config), "utf-16", newline="\r\n")
    command = [sys.executable, "-m", "serve_app.launcher", "serve", "run", folder / "serve.yaml"]
    with running(command, port) as server:
        yield server


@contextmanager
def warmroute_serve(*arguments, wrapper=(), **env):
    port = free_port()
    command = [*wrapper, WARMROUTE, "serve", *map(str, arguments), "--port", str(port)]
    with running(command, port, **env) as server:
        yield server


@contextmanager
def standalone(*arguments, **env):
    """A server with no Ray, once it has said that it is ready."""
    with warmroute_serve(*arguments, "--standalone", **env) as server:
        server.wait_until_ready()
        yield server
