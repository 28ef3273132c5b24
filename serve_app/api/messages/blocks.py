"""Content blocks: reading a request's, and the two kinds that hold more than their text shows."""

import base64
import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from replica.errors import RequestError
from serve_app.api.bodies import placeholder
from serve_app.http import limits

_T = TypeVar("_T")

CACHE_SECONDS = {"5m": 300.0, "1h": 3600.0}  # by `ttl`
_JSON_NAMES: dict[type, str] = {str: "a string", dict: "an object", bool: "true or false"}
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_SIGNED = b"warmroute:"
_INVALID_JSON = "INVALID_JSON"
_AROUND_INPUT = b"[" * 5  # how deep a call's `input` lies in the request that brings it back


class Block(NamedTuple):
    """An object of the request, checked as it is read: pydantic would hold the GIL for them all."""

    fields: dict[str, Any]
    path: str

    @property
    def kind(self) -> str:
        kind = self.fields.get("type")
        return kind if isinstance(kind, str) else self.get("type", str)

    def get(self, name: str, expected: type[_T], default: _T | None = None) -> _T:
        """A field with no default is required."""
        if (value := self.fields.get(name)) is None:
            value = default
        if not isinstance(value, expected):
            problem = "is required" if value is None else f"must be {_JSON_NAMES[expected]}"
            raise refusal(f"{self.path}.{name}", problem)
        return value

    def child(self, name: str) -> "Block":
        return Block(self.get(name, dict), f"{self.path}.{name}")

    def content(self) -> Iterator["Block"]:
        return read_blocks(self.fields.get("content"), f"{self.path}.content")

    def cache_seconds(self) -> float:
        """How long its `cache_control` asks that the prompt up to here be kept, or 0."""
        if self.fields.get("cache_control") is None:
            return 0
        ttl = self.child("cache_control").get("ttl", str, "5m")
        if ttl not in CACHE_SECONDS:
            raise refusal(f"{self.path}.cache_control.ttl", "must be 5m or 1h")
        return CACHE_SECONDS[ttl]

    def unsupported(self, where: str) -> RequestError:
        return refusal(self.path, f"has the type {self.kind!r:.60}, which is not supported {where}")


def refusal(path: str, problem: str) -> RequestError:
    return RequestError(f"{path} {problem}.", path)


def read_blocks(content: Any, path: str) -> Iterator[Block]:
    """A string is one text block."""
    if isinstance(content, str):
        yield Block({"type": "text", "text": content}, path)
    elif isinstance(content, list):
        for index, fields in enumerate(content):
            if not isinstance(fields, dict):
                raise refusal(f"{path}[{index}]", "must be an object")
            yield Block(fields, f"{path}[{index}]")
    elif content is not None:
        raise refusal(path, "must be a string or a list of blocks")


def text_of(block: Block, from_tool: bool) -> str:
    """What the model reads for a block. What a tool sent is never refused for not being text."""
    if block.kind == "text":
        return block.get("text", str)
    if block.kind == "search_result":
        return _passage(block, ("title", "source"), block, from_tool)
    if block.kind == "document" and (source := block.child("source")).kind in ("text", "content"):
        return _passage(block, ("title", "context"), source, from_tool)
    note = placeholder(block.kind)
    if from_tool:
        return f"\n{note or json.dumps(_unmarked(block), ensure_ascii=False)}\n"
    if note:
        # On this path and these words, Claude Code takes the block out and tries again.
        problem = f"Could not process {block.kind}, since this model reads only text."
        raise RequestError(f"{block.path}.{block.kind}: {problem}", block.path)
    raise block.unsupported("in a user's message")


def _passage(block: Block, headings: tuple[str, ...], source: Block, from_tool: bool) -> str:
    lines = [f"{name}: {text}" for name in headings if (text := block.get(name, str, ""))]
    if source.kind == "text":
        lines.append(source.get("data", str))
    else:
        lines += (text_of(part, from_tool) for part in source.content())
    return "\n".join([f"<{block.kind}>", *lines, f"</{block.kind}>\n"])


def _unmarked(block: Block) -> dict[str, Any]:
    return {name: value for name, value in block.fields.items() if name != "cache_control"}


def signature(omitted: str) -> str:
    """A thinking block's signature, which carries the reasoning that the block does not show."""
    return base64.b64encode(_SIGNED + omitted.encode()).decode()


def reasoning_of(block: Block) -> str:
    """Any other server's signature is passed over."""
    shown, signed = block.get("thinking", str, ""), block.get("signature", str, "")
    try:
        raw = base64.b64decode(signed)
        return shown or (raw[len(_SIGNED) :].decode() if raw.startswith(_SIGNED) else "")
    except ValueError:
        return shown


def tool_input(arguments: str) -> dict[str, Any]:
    """A call's `input`. Broken arguments are wrapped, since a client would run mended ones."""
    try:
        value = json.loads(arguments or "{}", strict=False)
        written = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        limits.check_structure(_AROUND_INPUT + written)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {_INVALID_JSON: arguments}


def arguments_of(block: Block) -> str:
    """The inverse of `tool_input`, but for JSON that only Python reads: a template would too."""
    given = block.get("input", dict, {})
    if len(given) == 1 and isinstance(broken := given.get(_INVALID_JSON), str):
        try:
            json.loads(broken)
        except ValueError:
            return broken
        except RecursionError:
            pass
    return _ENCODER.encode(given)
