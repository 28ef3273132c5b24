"""Keeps a Ray cluster that starts here to this machine.

`python -m serve_app.launcher COMMAND...` runs any command that way, `serve run` for one.
"""

import json
import os
import secrets
import site
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

# Of Serve's throughput settings, those that open no further port. The user's own values win.
_FAST = {
    "RAY_worker_niceness": "0",  # by default replicas would yield to every other process
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(256 << 20),
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    # On one machine, Ray's housekeeping takes its time from the model's cores.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_task_events_report_interval_ms": "0",
}


def quiet_environment() -> dict[str, str]:
    """Variables to set before Ray is imported.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it is running,
    unless ~/ray_bootstrap_config.yaml exists. Other tools act on that file, so Ray gets a home
    of its own, and what lives in the real one is pointed back there.
    """
    home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    ray_home = cache / "warmroute" / "ray-home"
    kept = {
        "XDG_CACHE_HOME": str(cache),
        "TRITON_HOME": str(home),
        "PYENV_ROOT": str(home / ".pyenv"),
        "PYTHONUSERBASE": site.getuserbase(),
        **_FAST,
    }
    try:
        _furnish(ray_home)
        if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
            kept["RAY_AUTH_TOKEN_PATH"] = str(_user_token(home))
    except OSError:  # a read-only home; Ray makes a token in the temporary one
        ray_home = Path(tempfile.mkdtemp(prefix="warmroute-"))
        _furnish(ray_home)
    return {name: os.environ.get(name, value) for name, value in kept.items()} | {
        "HOME": str(ray_home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # `ray start` reports even when off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
    }


def _furnish(ray_home: Path) -> None:
    ray_home.mkdir(parents=True, exist_ok=True)
    config = ray_home / "ray_bootstrap_config.yaml"
    if not config.exists():
        config.write_text("max_workers: 0\n")


def _user_token(home: Path) -> Path:
    """The token in Ray's usual place, where `serve status` and the like will look for it."""
    path = home / ".ray" / "auth_token"
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with suppress(FileExistsError), open(path, "x", opener=partial(os.open, mode=0o600)) as file:
        file.write(secrets.token_hex(32))
    return path


def _as_utf8(argument: str) -> str:
    """Serve reads only UTF-8, and Windows often saves a config as UTF-16."""
    if not argument.endswith((".yaml", ".yml")) or not os.path.isfile(argument):
        return argument
    raw = Path(argument).read_bytes()
    try:
        text = raw.decode(encoding := json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        sys.exit(f"warmroute: {argument}, line {line}: this is not UTF-8. Save the file as UTF-8.")
    if encoding.startswith("utf-8"):
        return argument
    with tempfile.TemporaryFile() as copy:  # it has no name, so a key in it is not left behind
        copy.write(text.encode())
        copy.seek(0)
        os.set_inheritable(descriptor := os.dup(copy.fileno()), True)
    return f"/dev/fd/{descriptor}"


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m serve_app.launcher COMMAND...")
    # An environment's own commands are found whether or not it is activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    command = [*map(_as_utf8, sys.argv[1:])] if sys.argv[1] == "serve" else sys.argv[1:]
    os.execvpe(command[0], command, os.environ | quiet_environment() | {"PATH": path})
