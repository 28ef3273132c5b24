"""What `warmroute serve` shows: the stages of its start, that it is ready, and the log."""

import json
import logging
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from replica.model_config.spec import ModelSpec
from serve_app.cli.status import describe_store_size
from serve_app.http.auth import KEY_VARIABLE
from serve_app.observability.log_writer import LogWriter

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
        self._log = LogWriter(2)  # stderr

    def emit(self, record: logging.LogRecord) -> None:
        when = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        self.show(when, self.format(record))

    def show(self, when: str, message: str) -> None:
        if message in _STAGES:
            if stage := self._stages.pop(message, None):
                say(stage)
        elif self._held is None:
            self._log.write(f"{when} {message}")
        else:
            self._held.append(f"{when} {message}")

    def finish(self) -> None:
        """Write the last lines. `close` would not do: uvicorn's set-up calls that on handlers."""
        self._log.close()

    def ready(self, text: str) -> None:
        print(text, flush=True)
        held, self._held, self._stages = self._held or [], None, {}
        for line in held:
            self._log.write(line)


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
        "Context length": _context_length(spec, fleet),
        "KV cache": _cache_size(fleet, spec.settings.block_size),
        "KV store": _store_size(fleet),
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


def _context_length(spec: ModelSpec, fleet: dict[str, Any]) -> str:
    length, reason = spec.max_length, spec.max_length_reason
    if 0 < (cache_tokens := _cache_tokens(fleet, spec.settings.block_size)) < length:
        reason = f"the KV cache holds no more: raise kv_cache_tokens for up to {length:,}"
        length = cache_tokens
    return f"{length:,} tokens ({reason})" if reason else f"{length:,} tokens"


def _cache_size(fleet: dict[str, Any], block_size: int) -> str:
    if not (replicas := fleet["replicas"]):
        return "sized when the first request starts a replica"
    each = f" in each of {len(replicas)} replicas" if len(replicas) > 1 else ""
    return f"{_cache_tokens(fleet, block_size):,} tokens{each} ({replicas[0]['hardware']})"


def _store_size(fleet: dict[str, Any]) -> str | None:
    if not (store := fleet.get("store")):
        return None
    if any(replica["store"] and replica["store"]["failing"] for replica in fleet["replicas"]):
        return "failing: the log says why"
    return describe_store_size(store)


def _cache_tokens(fleet: dict[str, Any], block_size: int) -> int:
    """The size of the smallest KV cache, or 0 if no replica runs."""
    blocks: int = min((replica["blocks"]["total"] for replica in fleet["replicas"]), default=0)
    return blocks * block_size
