"""What `warmroute serve` shows: the stages of its start, that it is ready, and the log."""

import json
import logging
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from replica.model_config.spec import ModelSpec
from serve_app.http.auth import KEY_VARIABLE

_STAGES = {
    "worker stage=load": "Loading the model...",
    "worker stage=compile": "Compiling kernels, which are then cached on disk...",
}


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        print(message, file=sys.stderr, flush=True)


class Console(logging.Handler):
    """Shows each stage once, however many workers reach it, and other lines once it is ready."""

    def __init__(self) -> None:
        super().__init__()
        self._stages = dict(_STAGES)
        self._held: list[str] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        when = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        self.show(when, self.format(record))

    def show(self, when: str, message: str) -> None:
        if message in _STAGES:
            if stage := self._stages.pop(message, None):
                say(stage)
        elif self._held is None:
            say(f"{when} {message}")
        else:
            self._held.append(f"{when} {message}")

    def ready(self, text: str) -> None:
        print(text, flush=True)
        held, self._held, self._stages = self._held or [], None, {}
        for line in held:
            say(line)


def describe_server(
    spec: ModelSpec,
    tool_format: str,
    url: str,
    fleet: dict[str, Any],
    keyed: bool,
    logs: Path | None,
) -> str:
    """`fleet` is what /fleet gives, and `logs` the folder of Ray's logs."""
    rows = {
        "Model": spec.name,
        "Context length": f"{spec.max_length:,} tokens",
        "KV cache": _cache_size(fleet, spec.settings.block_size),
        "Tool format": tool_format,
        "Live page": f"{url}/dashboard",
        "Ray's logs": logs,
    }
    body = {"model": spec.name, "messages": [{"role": "user", "content": "Hello!"}]}
    header = f'    -H "Authorization: Bearer ${KEY_VARIABLE}" \\\n' if keyed else ""
    lines = [
        f"Ready at {url}/v1",
        *(f"  {name:<16}{value}" for name, value in rows.items() if value),
        "Ctrl-C stops the server. Try:",
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\",
        f"{header}    -d {shlex.quote(json.dumps(body))}",
    ]
    return "\n".join(lines)


def _cache_size(fleet: dict[str, Any], block_size: int) -> str:
    if not (replicas := fleet["replicas"]):
        return "sized when the first request starts a replica"
    tokens = min(replica["blocks"]["total"] for replica in replicas) * block_size
    each = f" in each of {len(replicas)} replicas" if len(replicas) > 1 else ""
    return f"{tokens:,} tokens{each} ({replicas[0]['hardware']})"
