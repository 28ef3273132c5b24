"""What `warmroute serve` shows: the stages of its start, that it is ready, and the log."""

import json
import logging
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from replica.model_config.spec import ModelSpec
from serve_app.cli.status import describe_store_size
from serve_app.http.auth import KEY_VARIABLE
from serve_app.models.sharing import ExtraModel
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
    extras: Sequence[ExtraModel] = (),
) -> str:
    """`fleet` is what /fleet gives, and `logs` the folder of Ray's logs.

    `keyed` says whether the user has an operator's key.
    """
    rows = [
        ("Model", spec.name),
        *_model_rows(spec, fleet),
        ("Tool format", tool_format),
        *_extra_rows(extras, fleet),
        ("Live page", f"{url}/dashboard"),
        ("Ray's logs", logs),
    ]
    body = {"model": spec.name, "messages": [{"role": "user", "content": "Hello!"}]}
    as_tenant = not keyed and spec.settings.tenants_file
    variable = "TENANT_KEY" if as_tenant else KEY_VARIABLE
    header = f'    -H "Authorization: Bearer ${variable}" \\\n' if keyed or as_tenant else ""
    lines = [
        f"Ready at {url}/v1",
        *(f"  {name:<{18 if extras else 16}}{value}" for name, value in rows if value),
        "Ctrl-C stops the server. " + ("Try, with a tenant's key:" if as_tenant else "Try:"),
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\",
        f"{header}    -d {shlex.quote(json.dumps(body))}",
    ]
    return "\n".join(lines)


def _model_rows(spec: ModelSpec, fleet: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    yield "Adapters", ", ".join(adapter.name for adapter in spec.adapters)
    yield "Context length", _context_length(spec, fleet)
    yield "KV cache", _cache_size(fleet, spec.settings.block_size)
    yield "KV store", _store_size(fleet)


def _extra_rows(
    extras: Sequence[ExtraModel], fleet: dict[str, Any]
) -> Iterator[tuple[str, str | None]]:
    specs = {model.name: model for model in extras if isinstance(model, ModelSpec)}
    for own in fleet.get("extra_models", ()):
        yield "Extra model", own["model"]
        if error := own.get("error"):
            yield "  Cannot start", error
        elif own["min_replicas"] and not own["replicas"]:
            yield "  Replicas", "still starting"
        elif spec := specs.get(own["model"]):
            yield from ((f"  {name}", value) for name, value in _model_rows(spec, own))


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
