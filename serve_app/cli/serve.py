"""`warmroute serve`: checks what it can, downloads the model, and serves it until interrupted."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replica.errors import SetupError, WorkerError
from replica.executor.preload import preloading
from replica.executor.process import WorkerProcess
from replica.kv_store.location import check_credentials
from replica.logger import logger
from replica.model_config.spec import ModelSpec
from replica.settings import Settings
from serve_app.cli import ray_cluster
from serve_app.cli.console import Console, describe_server, say
from serve_app.cli.model_check import (
    count_gpus,
    in_child,
    read_spec,
    read_spec_and_tool_format,
    reading_extras,
)
from serve_app.cli.serve_config import ServeConfig
from serve_app.cli.serve_options import ServeOptions
from serve_app.cli.status import fetch_fleet
from serve_app.config import settings_by_model
from serve_app.http.auth import KEY_VARIABLE, METRICS_KEY_VARIABLE, KeyDigests, find_key
from serve_app.launcher import use_quiet_environment
from serve_app.models.sharing import ExtraModel, share_gpu_memory, share_gpus, share_server
from serve_app.tenants.entries import check_tenants_file
from serve_app.without_torch import hide_torch

if TYPE_CHECKING:
    from serve_app.api.renderer import Renderer

_LISTED_WITHIN_S = 30  # from the replicas' start until a gateway has heard from them all
_EXTRAS_WITHIN_S = 120  # after this, the ready message says that they are still starting


def run(options: ServeOptions) -> None:
    for number in ray_cluster.STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            signal.signal(number, signal.default_int_handler)
    key = _operators_key(options.settings)
    keys = KeyDigests.of(replace(options.settings, api_key=key))
    check_tenants_file(options.settings)
    _check_port(options.host, options.port)
    for own in settings_by_model(options.settings):
        if own.kv_store and not options.serve_config:  # which may give replicas the keys
            check_credentials(own.kv_store)
    if options.unneeded:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in options.unneeded)
        say(f"Not needed: {flags}. These are always on, or follow the model's own files.")
    if options.serve_config:  # whose args Serve would log
        given = {KEY_VARIABLE: key, METRICS_KEY_VARIABLE: options.settings.metrics_key}
        os.environ.update({variable: value for variable, value in given.items() if value})
    if options.standalone:
        _serve_standalone(options, key, keys)
    elif options.serve_config and options.serve_config.serve_only_keys:
        _serve_config_unchecked(options.serve_config, options.settings)
    else:
        _serve_on_ray(options, key, keys)


def _operators_key(settings: Settings) -> str | None:
    """With tenants and no key, one that nobody else knows, for this command's own requests."""
    if (key := find_key(settings.api_key)) or not settings.tenants_file:
        return key
    say(f"{KEY_VARIABLE} is not set, so nobody can read /fleet or the live page's figures.")
    return secrets.token_hex(32)


def _serve_standalone(options: ServeOptions, key: str | None, keys: KeyDigests) -> None:
    console, url = Console(), _url(options)
    logger.handlers = [console]  # reading a Serve config has put Ray's there
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Spawned first, so that it imports torch while the model's config is read.
    main = settings_by_model(options.settings)[0]
    with closing(WorkerProcess(main.tensor_parallel_size, own_group=True)) as worker:
        with in_child(read_spec, main) as result, reading_extras(options.settings) as others:
            hide_torch()
            from serve_app.standalone import serve_standalone

            spec, extras = result(), others()
        spec, extras = share_server(spec, share_gpu_memory(spec, extras), max_gateways=1)
        _download(spec, extras)

        def on_ready(renderer: "Renderer") -> None:
            tools = renderer.chats.template.formats.tool_format.name
            fleet, keyed = fetch_fleet(url, key), bool(find_key(main.api_key))
            console.ready(describe_server(spec, tools, url, fleet, keyed, None, extras))

        address = options.host, options.port
        try:
            asyncio.run(serve_standalone(spec, worker, keys, *address, on_ready, extras))
        except WorkerError as error:
            raise SetupError(f"the server could not start: {error}") from error


def _serve_on_ray(options: ServeOptions, key: str | None, keys: KeyDigests) -> None:
    # Whatever can fail without Ray does so first.
    main = settings_by_model(options.settings)[0]
    with (
        in_child(read_spec_and_tool_format, main) as result,
        reading_extras(options.settings) as others,
    ):
        use_quiet_environment()
        import_module("serve_app.app")  # and with it Ray, in the meantime
        (spec, tool_format), extras = result(), others()
    if any(isinstance(model, ModelSpec) and model.settings.device == "cuda" for model in extras):
        with in_child(count_gpus, main) as gpus:
            spec, extras = share_gpus(spec, extras, gpus())
    spec, extras = share_server(spec, extras)
    _download(spec, extras)
    config, console = options.serve_config, Console()
    url = _url(options) + (config.route_prefix if config else "")

    def on_ready(logs: Path) -> None:
        # A Serve config may override the count, so fewer are no error.
        count = spec.settings.min_replicas
        fleet = _wait_for(url, key, lambda fleet: len(fleet["replicas"]) >= count, _LISTED_WITHIN_S)
        if extras:
            fleet = _wait_for(url, key, _extras_have_settled, _EXTRAS_WITHIN_S)
        keyed = bool(find_key(main.api_key))
        console.ready(describe_server(spec, tool_format, url, fleet, keyed, logs, extras))

    # A Serve config may give its replicas another environment, or start none.
    with nullcontext() if config else preloading(spec) as preloaded:

        def deploy() -> None:
            ray_cluster.deploy(spec, extras, keys, options.host, options.port, preloaded)

        submit = config.deploy if config else deploy
        ray_cluster.run(submit, on_ready, console, bool(config), options.settings)


def _serve_config_unchecked(config: ServeConfig, settings: Settings) -> None:
    """For a config under which this process may reach neither the model nor the server."""
    console = Console()

    def on_ready(logs: Path) -> None:
        address = f"{config.host}, port {config.port}"
        console.ready(f"Ready on {address}. Ray's logs are in {logs}. Ctrl-C stops the server.")

    ray_cluster.run(config.deploy, on_ready, console, dashboard=True, settings=settings)


def _download(spec: ModelSpec, extras: Sequence[ExtraModel]) -> None:
    """Here, where its progress can be seen, and once for all workers."""
    _download_weights(spec)
    for model in extras:
        if isinstance(model, ModelSpec):
            with suppress(SetupError, OSError):  # its worker tries again, and reports the reason
                _download_weights(model)


def _download_weights(spec: ModelSpec) -> None:
    files = spec.files()
    if spec.settings.load_format != "dummy":
        if not files.is_local:
            say(f"Downloading {files.model}, unless it is cached...")
        files.weights()


def _check_port(host: str, port: int) -> None:
    if not 0 < port < 65536:
        raise SetupError(f"the port must be from 1 to 65535, not {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {host}, port {port}: {reason}") from error


def _url(options: ServeOptions) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    return f"http://[{host}]:{options.port}" if ":" in host else f"http://{host}:{options.port}"


def _extras_have_settled(fleet: dict[str, Any]) -> bool:
    return all(
        own.get("error") or len(own["replicas"]) >= own["min_replicas"]
        for own in fleet["extra_models"]
    )


def _wait_for(
    url: str, key: str | None, check: Callable[[dict[str, Any]], bool], timeout_s: float
) -> dict[str, Any]:
    """Return the fleet once it passes `check`, or once it has had time to."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(SetupError):
            if check(fleet := fetch_fleet(url, key)):
                return fleet
        time.sleep(0.1)
    return fetch_fleet(url, key)
