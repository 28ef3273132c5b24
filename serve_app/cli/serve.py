"""Serves a model on a Ray cluster of its own, for `warmroute serve`."""

import json
import logging
import os
import re
import shlex
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from replica.errors import SetupError
from replica.model_config.spec import ModelSpec, resolve
from replica.settings import Settings
from serve_app.cli.status import fetch_fleet
from serve_app.http.auth import KEY_VARIABLE, find_key, key_digest
from serve_app.launcher import quiet_environment

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_OUR_LINE = re.compile(rb"^INFO (\S+ [\d:]+)\S* .*? -- ((?:request|replica) id=.*)", re.MULTILINE)


def serve_locally(settings: Settings, host: str, port: int) -> None:
    """Serve until interrupted. What can be checked without Ray is checked first."""
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            signal.signal(number, signal.default_int_handler)
    key = find_key(settings.api_key)
    _check_port(host, port)
    spec = _prepare(settings)
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
    _say(f"Starting {spec.name} on the {'GPU' if spec.settings.device == 'cuda' else 'CPU'}...")
    with cluster() as logs:
        _deploy(spec, key, host, port, logs)
        _await_replicas(url, key, spec.settings.min_replicas)
        body = {"model": spec.name, "messages": [{"role": "user", "content": "Hello!"}]}
        header = f'    -H "Authorization: Bearer ${KEY_VARIABLE}" \\\n' if key else ""
        print(
            f"Ready at {url}/v1. Try:\n\n"
            f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
            f"{header}    -d {shlex.quote(json.dumps(body))}\n\n"
            f"Ray's logs are in {logs}. Ctrl-C stops the server.",
            flush=True,
        )
        _follow(Path(logs, "serve"))


def _check_port(host: str, port: int) -> None:
    if not 0 < port < 65536:
        raise SetupError(f"the port must be from 1 to 65535, not {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {host}, port {port}: {reason}") from error


def _prepare(settings: Settings) -> ModelSpec:
    """Download the model here, where its progress can be seen, and check the device."""
    from replica.text.chat_template import ChatTemplate
    from replica.text.tokenizer import Tokenizer
    from replica.text.warm_prompts import with_warm_prompts

    spec = resolve(settings)
    if spec.settings.device == "cuda":
        import torch

        from replica.worker.device import check_cuda

        check_cuda()
        spec = replace(spec, settings=spec.settings.on_gpus(torch.cuda.device_count()))
    files = spec.files()
    ChatTemplate(Tokenizer(files), spec.settings.chat_template)
    with_warm_prompts(spec)
    if settings.load_format != "dummy":
        files.weights()
    return spec


@contextmanager
def cluster() -> Iterator[str]:
    """Run Ray, and give the folder of its logs."""
    os.environ.update(quiet_environment())
    import ray

    try:
        context: Any = ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put its own there
        yield os.path.join(context.address_info["session_dir"], "logs")
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _say("Stopping...")
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=5)


def _deploy(spec: ModelSpec, key: str | None, host: str, port: int, logs: str) -> None:
    from ray import serve

    from serve_app.app import bind

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    quiet = {"enable_access_log": False}
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
        serve.run(bind(spec, key_digest(key)), name="warmroute")
    except RuntimeError as error:
        # A deployment's status holds the replica's whole traceback, which ends with the cause.
        apps = serve.status().applications.values()
        report = "\n".join(status.message for app in apps for status in app.deployments.values())
        causes = re.findall(r"^[\w.]*(?:Error|Exception): (.+)", report, re.MULTILINE)
        cause = causes[-1] if causes else str(error).strip().partition("\n")[0]
        raise SetupError(f"the server could not start: {cause} (logs: {logs})") from error


def _await_replicas(url: str, key: str | None, count: int) -> None:
    """Wait for the gateway to hear from every replica, which takes a moment more."""
    for _ in range(300):
        with suppress(SetupError):
            if len(fetch_fleet(url, key)["replicas"]) >= count:
                return
        time.sleep(0.1)
    raise SetupError(f"the replicas started, but {url}/fleet does not list them")


def _follow(folder: Path) -> None:
    """Show the gateways' lines on requests and replicas, and nothing else of Ray's logs."""
    read: dict[Path, int] = {}
    while True:
        for path in folder.glob("replica_*_Gateway_*.log"):
            with suppress(OSError), path.open("rb") as file:
                start = read.get(path, 0)
                start = file.seek(start if start <= path.stat().st_size else 0)  # it was rotated
                lines = file.read().rpartition(b"\n")[0]
                read[path] = start + len(lines)
                for when, message in _OUR_LINE.findall(lines):
                    _say((when + b" " + message).decode(errors="replace"))
        time.sleep(0.25)


def _say(message: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        print(message, file=sys.stderr, flush=True)
