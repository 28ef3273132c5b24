"""Recorded coding-agent sessions, in the format of WEKA's kv-cache-tester: a JSON file for each."""

import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_MAX_TOKENS = 1 << 24
_MAX_SECONDS = 1e12
_MAX_FILE_BYTES = 1 << 28
_ARCHIVES = ".tar", ".tar.xz", ".tar.gz", ".tar.bz2", ".tgz"


class Turn(NamedTuple):
    """One request of a session, or of one of its subagents."""

    after: int | None  # the index of the turn that must end first. None: it opens the session.
    think_s: float  # from then until it is sent
    prompt_tokens: int
    output_tokens: int
    # An id for each full block of the prompt. Equal ids after an equal prefix mean equal tokens.
    # Negative ids are the tools and the system prompt, and hold across sessions. Others do not.
    blocks: Sequence[int]
    calls_tool: bool  # the answer ends in a tool call


class Session(NamedTuple):
    name: str
    block_size: int
    turns: list[Turn]


class SessionError(ValueError):
    pass


def holds_sessions(path: Path) -> bool:
    """Whether the path is of the kinds that `read_sessions` takes."""
    return path.is_dir() or path.name.endswith(_ARCHIVES)


def read_sessions(path: Path, max_turns: int, max_prompt_tokens: int) -> list[Session]:
    """Read a folder or a tar archive, in the order of the files' names.

    A session ends after `max_turns`, or before its first prompt above `max_prompt_tokens`. One
    that is left with no turn is left out.
    """
    sessions = []
    try:
        for name, content in _files(path):
            try:
                sessions.append(_parse(name, json.loads(content), max_turns, max_prompt_tokens))
            except json.JSONDecodeError as error:
                raise SessionError(f"{name}, line {error.lineno}: not JSON ({error.msg})") from None
            except (ValueError, RecursionError) as error:
                raise SessionError(f"{name}: {error}") from None
    except (OSError, EOFError, tarfile.TarError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is not a whole tar archive"
        raise SessionError(f"cannot read {path}: {reason}") from error
    if not sessions:
        raise SessionError(f"{path} has no .json files")
    if not (kept := [session for session in sessions if session.turns]):
        raise SessionError(f"{path} has no session that starts within {max_prompt_tokens} tokens")
    return sorted(kept, key=lambda session: session.name)


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    def is_session(name: str, size: int) -> bool:
        wanted = name.endswith(".json") and not name.startswith(".")  # macOS adds ._NAME files
        if wanted and size > _MAX_FILE_BYTES:
            raise SessionError(f"{name} is larger than {_MAX_FILE_BYTES >> 20} MiB")
        return wanted

    if path.is_dir():
        for file in path.rglob("*.json"):
            if file.is_file() and is_session(file.name, file.stat().st_size):
                yield file.name, file.read_bytes()
        return
    with tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            wanted = member.isfile() and is_session(name, member.size)
            if wanted and (content := archive.extractfile(member)):
                yield name, content.read()


def _parse(name: str, session: Any, max_turns: int, max_prompt_tokens: int) -> Session:
    block_size = _whole(session, "block_size", minimum=1)
    turns: list[Turn] = []

    def add_agent(agent: Any, after: int | None, delay_s: float, first_shared_id: int) -> None:
        """Add the turns of the main agent or of a subagent, the first of them after `after`."""
        if not isinstance(requests := agent.get("requests"), list):
            raise ValueError("requests must be a list")
        shared_tokens = _whole(agent, "tool_tokens", 0, 0) + _whole(agent, "system_tokens", 0, 0)
        shared: dict[int, int] | None = None
        ended_at = 0.0
        for request in requests:
            began_at = _seconds(request, "t")
            if len(turns) == max_turns:
                return
            if request.get("type") == "subagent":  # its `t` is when it ended
                began_at -= _seconds(request, "duration_ms") / 1000
                add_agent(request, after, max(0.0, began_at - ended_at), -_MAX_TOKENS)
                continue
            if (length := _whole(request, "in", minimum=1)) > max_prompt_tokens:
                return
            ids = request.get("hash_ids")
            if not isinstance(ids, list) or {*map(type, ids)} - {int} or min(ids, default=0) < 0:
                raise ValueError("hash_ids must be a list of whole numbers from 0")
            if not 0 <= len(ids) - length // block_size <= 1:
                raise ValueError(f"{length} tokens need {length // block_size} hash_ids")
            if shared is None:
                leading = ids[: shared_tokens // block_size]
                shared = {block: first_shared_id - n for n, block in enumerate(leading)}
                think_s = delay_s
            else:
                think_s = _seconds(request, "think_time", max(0.0, began_at - ended_at))
            blocks = [shared.get(block) or block for block in ids[: length // block_size]]
            output = max(1, _whole(request, "out", minimum=0))
            calls_tool = request.get("stop") == "tool_use"
            turns.append(Turn(after, think_s, length, output, blocks, calls_tool))
            after, ended_at = len(turns) - 1, began_at + _seconds(request, "api_time")

    add_agent(session, None, 0.0, -1)
    return Session(name, block_size, turns)


def _field(record: Any, key: str, default: float | None) -> Any:
    if not isinstance(record, dict):
        raise ValueError("a session and each of its requests must be a JSON object")
    return default if record.get(key) is None else record[key]


def _whole(record: Any, key: str, minimum: int, default: int | None = None) -> int:
    value = _field(record, key, default)
    if type(value) not in (int, float) or not minimum <= value < _MAX_TOKENS or value % 1:
        raise ValueError(f"{key} must be a whole number from {minimum} to {_MAX_TOKENS - 1}")
    return int(value)


def _seconds(record: Any, key: str, default: float = 0.0) -> float:
    value = _field(record, key, default)
    if type(value) not in (int, float) or not 0 <= value < _MAX_SECONDS:
        raise ValueError(f"{key} must be a number from 0 to {_MAX_SECONDS:g}")
    return float(value)
