"""Starts only those of Ray's processes that Serve needs. `ray.init` has no options for that."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

_SKIPPED = "start_monitor", "start_log_monitor", "start_api_server"
# These override Ray's own, which come before them.
_RAYLET_FLAGS = [
    # The raylet insists on an agent that lives until its input closes. Port -1 is "not in use".
    "--dashboard_agent_command=sh -c 'exec cat'",
    "--dashboard_agent_listen_port=-1",
    "--metrics_agent_port=-1",
    "--metrics_export_port=-1",
    # For Serve's controller and proxy, a gateway and a replica. Ray would start one for each core.
    f"--num_prestart_python_workers={min(4, os.cpu_count() or 1)}",
]


@contextmanager
def lean_ray() -> Iterator[None]:
    """A cluster that starts in this block lacks four processes that would only idle.

    They are the node autoscaler, the forwarder of logs to drivers, and the dashboard's server and
    agent, which without a dashboard only report usage and Ray's own metrics.
    """
    from ray._private import node, services, utils

    start = services.start_ray_process

    def start_process(command: list[str], kind: str, **options: Any) -> Any:
        return start(command + _RAYLET_FLAGS if kind == "raylet" else command, kind, **options)

    with (
        mock.patch.multiple(node.Node, **dict.fromkeys(_SKIPPED, mock.DEFAULT)),
        mock.patch.object(services, "start_ray_process", start_process),
        # This imports the dashboard's dependencies, only to choose the agent's flags.
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=None),
    ):
        yield
