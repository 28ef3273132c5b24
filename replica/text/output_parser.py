"""Parses generated text, as it streams, into reasoning, content and tool calls.

The parsers are generators over one shared buffer, and each yields when it needs more text. Whatever
turns out not to be a tool call is content, so no text is lost.
"""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from replica.text.detokenizer import partial_match
from replica.text.formats.tool_formats import END_THINK, THINK, ToolCallFormat

Kind: TypeAlias = Literal["content", "reasoning", "call", "arguments"]
# Whether the output has a reasoning section: never, if it opens with <think>, or from its first
# token, because the prompt ended with <think>.
ReasoningMode: TypeAlias = Literal["off", "optional", "started"]
_T = TypeVar("_T")
_Parse: TypeAlias = Generator[None, None, _T]  # yields when it needs more text

# A call's header is all that comes before its arguments. Group 1 is the function's name.
_JSON_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_BARE_HEADER = re.compile(r"([\w.:-]+)(?:\[CALL_ID\])?\w*\[ARGS\]\s*(?=\{)")
_MAX_HEADER_LENGTH = 256
# What follows a call's arguments: the rest of the object around them, or too little to tell.
_OBJECT_TAIL = re.compile(r'\s*(}|,\s*")')
_AMBIGUOUS_TAIL = re.compile(r"\s*(,\s*)?")
_JSON_PUNCTUATION = re.compile(r'\\.?|["{}]', re.S)


class Piece(NamedTuple):
    """A delta of parsed output. A tool call is a `call` piece and then its `arguments` pieces."""

    kind: Kind
    text: str  # for a `call`, the function's name


@dataclass(frozen=True)
class ParserConfig:
    """What a request's output may contain besides content."""

    reasoning: ReasoningMode = "off"
    tool_format: ToolCallFormat | None = None  # None: tool calls are not parsed
    tool_names: frozenset[str] = frozenset()
    parallel_tool_calls: bool = True
    # The content is JSON, whose strings may spell a bot_token. So calls count only at the start.
    json_content: bool = False
    kept_special_tokens: frozenset[int] = frozenset()  # tags that the detokenizer must not skip


class OutputParser:
    """Parses one choice: first its reasoning, then its content and tool calls."""

    def __init__(self, config: ParserConfig) -> None:
        self._buffer = _TextBuffer()
        self.reasoning = ReasoningParser(self._buffer, config.reasoning)
        self.tool_calls = ToolCallParser(self._buffer, config)
        self._parsing = self._parse()

    def add(self, text: str, last: bool = False) -> list[Piece]:
        """Take more text, and return the pieces that are now certain."""
        buffer = self._buffer
        buffer.text += text
        buffer.ended = last
        next(self._parsing, None)
        pieces, buffer.pieces = buffer.pieces, []
        return pieces

    def _parse(self) -> _Parse[None]:
        yield from self.reasoning.parse()
        yield from self.tool_calls.parse()
        while not self.tool_calls.done:
            self._buffer.emit("content", len(self._buffer.text))
            yield


class ReasoningParser:
    """Parses the <think> section with which an output may begin."""

    def __init__(self, buffer: "_TextBuffer", mode: ReasoningMode) -> None:
        self._buffer = buffer
        self._mode = mode
        self.active = False  # the text so far ends inside the section

    def parse(self) -> _Parse[None]:
        buffer = self._buffer
        if self._mode == "off":
            return
        if self._mode == "optional" and not (yield from buffer.consume(THINK)):
            return
        self.active = True
        yield from buffer.skip_newlines()
        yield from buffer.emit_until(END_THINK, "reasoning")
        self.active = False
        yield from buffer.skip_newlines()


class ToolCallParser:
    """Parses tool calls, and the content before and between them."""

    def __init__(self, buffer: "_TextBuffer", config: ParserConfig) -> None:
        self._buffer = buffer
        self._config = config
        self.truncated = False  # the output ended inside a call's arguments
        self.done = False  # the one call allowed is complete, so generation should stop

    def parse(self) -> _Parse[None]:
        """Return once no further call can follow."""
        buffer, tool_format = self._buffer, self._config.tool_format
        if tool_format is None:
            return
        if not tool_format.bot_token or self._config.json_content:
            # Calls can only come at the very start.
            consumed = yield from buffer.consume(tool_format.bot_token)
            if consumed is not None:
                yield from self._parse_calls(tool_format, consumed)
            return
        while not self.done:
            consumed = yield from buffer.emit_until(tool_format.bot_token, "content")
            if not consumed:
                return
            yield from self._parse_calls(tool_format, consumed)

    def _parse_calls(self, tool_format: ToolCallFormat, consumed: str) -> _Parse[None]:
        """Parse consecutive calls. The text `consumed` before one is content if none follows."""
        buffer = self._buffer
        consumed += (yield from buffer.consume(tool_format.list_start.strip())) or ""
        while (yield from self._parse_call(tool_format)):
            if not self._config.parallel_tool_calls:
                self.done = True
                return
            yield from buffer.consume(tool_format.call_end.removeprefix("}").strip())
            separator = yield from buffer.consume((tool_format.separator or ";").strip())
            if separator is None and tool_format.bot_token:
                yield from buffer.consume(tool_format.list_end)
                yield from buffer.skip_newlines()
                return
            consumed = separator or ""
        buffer.text = consumed + buffer.text
        buffer.emit("content", len(consumed))

    def _parse_call(self, tool_format: ToolCallFormat) -> _Parse[bool]:
        """Parse one call and stream its arguments. If none is next, consume nothing."""
        buffer, scanner = self._buffer, _JsonObjectScanner()
        is_json = bool(tool_format.name_prefix)
        pattern = _JSON_HEADER if is_json else _BARE_HEADER
        # After a bot_token, a JSON object is worth waiting for however long it is.
        waits_for_object = is_json and bool(tool_format.bot_token)
        while True:
            text = buffer.text.lstrip()
            if header := pattern.match(text):
                break
            if is_json and text and text[0] != "{":
                return False
            if is_json and (end := scanner.find_end(text)):
                return self._parse_complete_call(text, end, tool_format)
            if buffer.ended or (len(text) > _MAX_HEADER_LENGTH and not waits_for_object):
                return False
            yield
        name = header[1]
        if not self._is_tool_name(name, tool_format):
            return False
        buffer.pieces.append(Piece("call", name))
        buffer.text = text[header.end() :]
        self.truncated = not (yield from buffer.emit_object("arguments"))
        if is_json:  # drop the rest of the enclosing object, unless the model left it out
            while _AMBIGUOUS_TAIL.fullmatch(buffer.text) and not buffer.ended:
                yield
            if _OBJECT_TAIL.match(buffer.text):
                yield from buffer.emit_object(None, depth=1)
        return True

    def _parse_complete_call(self, text: str, end: int, tool_format: ToolCallFormat) -> bool:
        """Parse a call that could not be streamed, from its complete JSON in `text[:end]`.

        Its keys are in another order, or its arguments are missing or written as a string.
        """
        try:
            call = json.loads(text[:end])
        except (ValueError, RecursionError):
            return False
        arguments = call.get("arguments", call.get("parameters"))
        if arguments is None and tool_format.bot_token:
            arguments = {}
        if not isinstance(arguments, str | dict):
            return False
        if not self._is_tool_name(call.get("name"), tool_format):
            return False
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        # A JSON escape may have spelled half of a surrogate pair.
        name, arguments = (t.encode(errors="replace").decode() for t in (call["name"], arguments))
        self._buffer.pieces += Piece("call", name), Piece("arguments", arguments)
        self._buffer.text = text[end:]
        return True

    def _is_tool_name(self, name: object, tool_format: ToolCallFormat) -> bool:
        """After a bot_token any name counts, so that the client can report an unknown tool."""
        if not isinstance(name, str):
            return False
        return bool(tool_format.bot_token) or name in self._config.tool_names


class _TextBuffer:
    """The text that is not yet parsed, and the pieces that are not yet returned."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False  # no more text will come
        self.pieces: list[Piece] = []

    def emit(self, kind: Kind | None, length: int) -> None:
        """Move the first `length` characters into a piece, or drop them if `kind` is None."""
        if length and kind:
            self.pieces.append(Piece(kind, self.text[:length]))
        self.text = self.text[length:]

    def emit_until(self, tag: str, kind: Kind) -> _Parse[str]:
        """Emit text up to `tag`, then consume and return the tag and the whitespace before it.

        Return "" if the output ends without the tag.
        """
        while (at := self.text.find(tag)) < 0:
            if self.ended:
                self.emit(kind, len(self.text))
                return ""
            self.emit(kind, len(self.text[: partial_match(self.text, tag)].rstrip()))
            yield
        self.emit(kind, len(self.text[:at].rstrip()))
        space, _, self.text = self.text.partition(tag)
        return space + tag

    def emit_object(self, kind: Kind | None, depth: int = 0) -> _Parse[bool]:
        """Emit a JSON object that has `depth` braces open already. Return whether it closed."""
        scanner = _JsonObjectScanner(depth)
        while True:
            end = scanner.find_end(self.text)
            scanner.position = 0  # what it has scanned now leaves the buffer
            self.emit(kind, end or len(self.text))
            if end or self.ended:
                return bool(end)
            yield

    def consume(self, tag: str) -> _Parse[str | None]:
        """Consume and return `tag` and the whitespace before it. Return None if it is not next."""
        while not self.text.lstrip().startswith(tag):
            if self.ended or not tag.startswith(self.text.lstrip()):
                return None
            yield
        end = self.text.find(tag) + len(tag)
        consumed, self.text = self.text[:end], self.text[end:]
        return consumed

    def skip_newlines(self) -> _Parse[None]:
        while not (text := self.text.lstrip("\n")) and not self.ended:
            yield
        self.text = text


class _JsonObjectScanner:
    """Finds the end of a JSON object whose text is still growing."""

    def __init__(self, depth: int = 0) -> None:
        self.position = 0  # where the next scan starts
        self._depth = depth
        self._in_string = False
        self._in_escape = False  # the last scan ended on a backslash

    def find_end(self, text: str) -> int | None:
        """Scan on from `position`. Return the index after the closing brace, once it has come."""
        start, self.position = self.position, len(text)
        if start == len(text):
            return None
        if self._in_escape:
            start += 1
            self._in_escape = False
        for match in _JSON_PUNCTUATION.finditer(text, start):
            symbol = match[0]
            self._in_escape = symbol == "\\"
            self._in_string ^= symbol == '"'
            if not self._in_string and symbol in "{}":
                self._depth += 1 if symbol == "{" else -1
                if not self._depth:
                    return match.end()
        return None
