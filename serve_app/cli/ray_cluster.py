"""A Ray cluster on this machine, for the length of `warmroute serve`."""

import asyncio
import logging
import os
import re
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from replica.errors import SetupError
from replica.model_config.spec import ModelSpec
from replica.settings import Settings
from serve_app.cli.console import Console, say
from serve_app.cli.lean_ray import lean_ray
from serve_app.config import settings_by_model
from serve_app.http.auth import KeyDigests
from serve_app.launcher import use_quiet_environment
from serve_app.models.sharing import ExtraModel

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_GROUP_SIGNALS = signal.SIGTERM, signal.SIGHUP  # Ray itself blocks SIGINT for them
_POLL_S = 0.25
_DRAIN_MARGIN_S = 3
_OUR_LINE = re.compile(
    r"^[A-Z]+ (\S+ [\d:]+)\S* .*? -- "
    r"((?:request id|replica id|worker stage|kv_store event|tenants event|model event)=.*)",
    re.MULTILINE,
)


@contextmanager
def cluster(dashboard: bool = False) -> Iterator[Path]:
    """Run Ray, and give the folder of its logs. `serve status` needs the dashboard."""
    use_quiet_environment()
    warnings.simplefilter("ignore")  # Ray's, on its own defaults, which users can do nothing about
    import ray

    try:
        # Ray's processes inherit this, so a signal to the whole group leaves them up for the drain.
        signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
        with nullcontext() if dashboard else lean_ray():
            context: Any = ray.init(
                address="local",
                namespace="serve",
                include_dashboard=dashboard,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put its own there
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS)
        logging.getLogger("ray.serve").disabled = True
        yield Path(context.address_info["session_dir"], "logs")
    finally:
        with _stopping():
            ray.shutdown()


@contextmanager
def _stopping() -> Iterator[None]:
    """Ignore further signals, and after the block kill every process that this one has started."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    say("Stopping...")
    started = psutil.Process().children(recursive=True)
    yield
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=5)


def run(
    submit: Callable[[], None],
    on_ready: Callable[[Path], None],
    console: Console,
    dashboard: bool,
    settings: Settings,
) -> None:
    """Start Ray, `submit` the application, and show its log until interrupted."""
    say("Starting Ray...")
    with cluster(dashboard) as logs:
        submit()
        tail, ready = _LogTail(logs, console), False
        try:
            while True:
                running = ready or _is_running(logs)
                tail.poll()
                if running and not ready:
                    ready = True
                    on_ready(logs)
                time.sleep(_POLL_S)
        except KeyboardInterrupt:
            if not ready:
                raise
            with suppress(KeyboardInterrupt):
                drain_s = settings.shutdown_timeout_s
                say(f"Answers under way have {drain_s:g} s to end. Another signal stops at once.")
                _call_every_replica("Gateway", "drain", drain_s)
                with_store = [own for own in settings_by_model(settings) if own.kv_store]
                if save_s := max((own.handover_timeout_s for own in with_store), default=0):
                    say(f"Saving the cache to kv_store, for {save_s:g} s at most.")
                    _call_every_replica("Engine", "save_to_store", save_s)
            # No `ray.shutdown`: it takes seconds, and a handle's thread could then start Ray anew.
            with _stopping():
                tail.poll()
                console.finish()
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Ray would complain of the kills
            os._exit(0)


def _call_every_replica(kind: str, method: str, timeout_s: float) -> None:
    """Wait for the calls on a thread, since Ray may hang or have died.

    `kind` is a deployment's name, less the part that names an extra model.
    """

    async def call_all() -> None:
        from ray import serve

        with suppress(Exception):
            calls = [
                serve.get_deployment_handle(deployment, name).broadcast(method)
                for name, application in serve.status().applications.items()
                if {"Gateway", "Engine"} <= application.deployments.keys()
                for deployment in application.deployments
                if deployment.partition("-")[0] == kind
            ]
            results = (call.results_async(return_exceptions=True) for call in calls)
            await asyncio.gather(*results, return_exceptions=True)  # one with no replica raises
            await asyncio.sleep(_POLL_S)  # for Serve's proxy to pass the last events on

    calling = threading.Thread(target=asyncio.run, args=[call_all()], daemon=True)
    calling.start()
    calling.join(timeout_s + _DRAIN_MARGIN_S)


def deploy(
    spec: ModelSpec,
    extras: Sequence[ExtraModel],
    keys: KeyDigests,
    host: str,
    port: int,
    preloaded: str | None,
) -> None:
    """Submit the application, without waiting for it."""
    from ray import serve

    from serve_app.app import bind

    quiet = {"enable_access_log": False}
    serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
    target = serve.RunTarget(bind(spec, keys, preloaded=preloaded, extras=extras), name="warmroute")
    serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )


def _is_running(logs: Path) -> bool:
    """Whether every application has started. Raise SetupError if one has failed to."""
    from ray import serve

    applications = serve.status().applications.values()
    for application in applications:
        if application.status == "DEPLOY_FAILED":
            # A status holds a whole traceback, which ends with the cause.
            messages = (deployment.message for deployment in application.deployments.values())
            report = "\n".join([application.message, *messages])
            causes = re.findall(r"^[\w.]*(?:Error|Exception): (.+)", report, re.MULTILINE)
            cause = causes[-1] if causes else report.strip().partition("\n")[0]
            raise SetupError(f"the server could not start: {cause} (logs: {logs})")
    return bool(applications) and all(app.status == "RUNNING" for app in applications)


class _LogTail:
    """Passes our own lines in the replicas' log files to the console, and none of Ray's."""

    def __init__(self, logs: Path, console: Console) -> None:
        self._folder, self._console = logs / "serve", console
        self._offsets: dict[Path, int] = {}

    def poll(self) -> None:
        for path in self._folder.glob("replica_*.log"):
            with suppress(OSError), path.open("rb") as file:
                start = self._offsets.get(path, 0)
                start = file.seek(start if start <= path.stat().st_size else 0)  # it was rotated
                lines = file.read().rpartition(b"\n")[0]
                self._offsets[path] = start + len(lines)
                for when, message in _OUR_LINE.findall(lines.decode(errors="replace")):
                    self._console.show(when, message)
