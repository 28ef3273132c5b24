"""Reads an answer's text, as it comes, into reasoning, content and tool calls.

Whatever turns out not to be a call is content, so no text is lost.
"""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from replica.text.detokenizer import partial_match
from replica.text.tool_formats import END_THINK, THINK, ToolCallFormat

Kind: TypeAlias = Literal["content", "reasoning", "call", "arguments"]
_T = TypeVar("_T")
_Reading: TypeAlias = Generator[None, None, _T]  # it yields when it needs more text

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_BARE_HEAD = re.compile(r"([\w.:-]+)(?:\[CALL_ID\])?\w*\[ARGS\]\s*(?=\{)")
_LONGEST_HEAD = 256
_UNDECIDED, _REST = re.compile(r"\s*(,\s*)?"), re.compile(r'\s*(}|,\s*")')
_STRUCTURE = re.compile(r'\\.?|["{}]', re.S)


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, its function's name


@dataclass(frozen=True)
class ParserConfig:
    """What an answer may hold beside content."""

    thinking: Literal["no", "maybe", "begun"] = "no"
    syntax: ToolCallFormat | None = None
    names: frozenset[str] = frozenset()
    parallel: bool = True
    calls_lead: bool = False  # content is JSON, in whose strings a marker is only text
    shown: frozenset[int] = frozenset()  # special tokens that are part of all this


class OutputParser:
    def __init__(self, expected: ParserConfig) -> None:
        self._expected, self._text, self._ended = expected, "", False
        self._pieces: list[Piece] = []
        self._reading = self._read()
        self.thinking = self.cut_short = False  # the latter, within a call's arguments
        self.done = False  # its one call is whole, and the rest is not wanted

    def add(self, text: str, last: bool = False) -> list[Piece]:
        self._text, self._ended = self._text + text, last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read(self) -> _Reading[None]:
        expected, syntax = self._expected, self._expected.syntax
        thinks = expected.thinking == "begun"
        if thinks or (expected.thinking == "maybe" and (yield from self._take(THINK))):
            self.thinking = True
            yield from self._skip_space()
            yield from self._pass_until(END_THINK, "reasoning")
            self.thinking = False
            yield from self._skip_space()
        if syntax and syntax.marker and not expected.calls_lead:
            while not self.done and (
                gap := (yield from self._pass_until(syntax.marker, "content"))
            ):
                yield from self._calls(syntax, gap)
        elif syntax and (lead := (yield from self._take(syntax.marker))) is not None:
            yield from self._calls(syntax, lead)
        while not self.done:
            self._emit("content", len(self._text))
            yield

    def _calls(self, syntax: ToolCallFormat, gap: str) -> _Reading[None]:
        """Read calls for as long as they follow each other. `gap` is what led up to the first."""
        gap += (yield from self._take(syntax.start.strip())) or ""
        while (yield from self._call(syntax)):
            if not self._expected.parallel:
                self.done = True
                return
            yield from self._take(syntax.closing.removeprefix("}").strip())
            following = yield from self._take((syntax.between or ";").strip())
            if following is None and syntax.marker:
                yield from self._take(syntax.end)
                yield from self._skip_space()
                return
            gap = following or ""
        self._text = gap + self._text
        self._emit("content", len(gap))

    def _call(self, syntax: ToolCallFormat) -> _Reading[bool]:
        """Read one call. If there is none, take nothing."""
        pattern, braces, head = _HEAD if syntax.opening else _BARE_HEAD, _Braces(), None
        while True:
            text = self._text.lstrip()
            if (head := pattern.match(text)) or (text and syntax.opening and text[0] != "{"):
                break
            if syntax.opening and (end := braces.close(text)):
                return self._whole_call(text, end, syntax)
            endless = len(text) > _LONGEST_HEAD and not (syntax.marker and syntax.opening)
            if endless or self._ended:
                break
            yield
        if not head or not self._is_tool(head[1], syntax):
            return False
        self._pieces.append(Piece("call", head[1]))
        self._text = text[head.end() :]
        self.cut_short = not (yield from self._pass_object(_Braces(), "arguments"))
        if syntax.opening:  # the rest of the object around them, unless the model has left it out
            while _UNDECIDED.fullmatch(self._text) and not self._ended:
                yield
            if _REST.match(self._text):
                yield from self._pass_object(_Braces(1), None)
        return True

    def _whole_call(self, text: str, end: int, syntax: ToolCallFormat) -> bool:
        """One in another order, or with its arguments left out or written as a string."""
        try:
            call = json.loads(text[:end])
        except (ValueError, RecursionError):
            return False
        arguments = call.get("arguments", call.get("parameters"))
        arguments = {} if arguments is None and syntax.marker else arguments
        if not isinstance(arguments, str | dict) or not self._is_tool(call.get("name"), syntax):
            return False
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        # An escape may have spelled half of a surrogate pair.
        name, arguments = (t.encode(errors="replace").decode() for t in (call["name"], arguments))
        self._pieces += Piece("call", name), Piece("arguments", arguments)
        self._text = text[end:]
        return True

    def _is_tool(self, name: object, syntax: ToolCallFormat) -> bool:
        """After a marker, any name is meant as a call, and the client can say that it is wrong."""
        return isinstance(name, str) and (bool(syntax.marker) or name in self._expected.names)

    def _pass_object(self, braces: "_Braces", kind: Kind | None) -> _Reading[bool]:
        """Return whether it came to its end."""
        while True:
            end, braces.read = braces.close(self._text), 0
            self._emit(kind, end or len(self._text))
            if end or self._ended:
                return bool(end)
            yield

    def _pass_until(self, tag: str, kind: Kind) -> _Reading[str]:
        """Pass text on, up to a tag. Return the tag with the space before it, or else nothing."""
        while (at := self._text.find(tag)) < 0:
            if self._ended:
                self._emit(kind, len(self._text))
                return ""
            self._emit(kind, len(self._text[: partial_match(self._text, tag)].rstrip()))
            yield
        self._emit(kind, len(self._text[:at].rstrip()))
        space, _, self._text = self._text.partition(tag)
        return space + tag

    def _take(self, tag: str) -> _Reading[str | None]:
        """Take a tag and the space before it, if that is what comes next."""
        while not self._text.lstrip().startswith(tag):
            if self._ended or not tag.startswith(self._text.lstrip()):
                return None
            yield
        end = self._text.find(tag) + len(tag)
        taken, self._text = self._text[:end], self._text[end:]
        return taken

    def _skip_space(self) -> _Reading[None]:
        while not (text := self._text.lstrip("\n")) and not self._ended:
            yield
        self._text = text

    def _emit(self, kind: Kind | None, length: int) -> None:
        if length and kind:
            self._pieces.append(Piece(kind, self._text[:length]))
        self._text = self._text[length:]


class _Braces:
    """Finds the end of a JSON object whose text is still growing."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._escaping = depth, False
        self._quoted, self.read = False, 0

    def close(self, text: str) -> int | None:
        """Go on from `read`. Return the place after the last brace, once it has come."""
        start, self.read = self.read, len(text)
        if start == len(text):
            return None
        start, self._escaping = start + self._escaping, False
        for match in _STRUCTURE.finditer(text, start):
            self._escaping = match[0] == "\\"
            self._quoted ^= match[0] == '"'
            if not self._quoted and match[0] in "{}":
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    return match.end()
        return None
