"""Parses tool calls, and the content before and between them."""

import json
import re
from functools import partial

from replica.text.formats.parsers.buffer import MAX_HEADER_LENGTH, JsonScanner, Parse, TextBuffer
from replica.text.formats.parsers.config import ParserConfig
from replica.text.formats.parsers.literals import LiteralParser
from replica.text.formats.parsers.parameters import ParameterParser
from replica.text.formats.syntax import Literals, Parameters, ToolCallFormat
from replica.text.formats.value_types import ParameterTypes

_NAME = re.compile(r"[\w.:-]*")
# All that comes before the arguments of a call that is a JSON object. Group 1 is the name.
_JSON_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


class ToolCallParser:
    def __init__(self, buffer: TextBuffer, config: ParserConfig) -> None:
        self._buffer, self._config = buffer, config
        self._taken: list[str] = []  # since the last call. It is content if no call follows.
        self.truncated = False  # the output ended inside a call's arguments
        self.done = False  # the one call allowed is complete, so generation should stop

    def parse(self) -> Parse[None]:
        """Return once no further call can follow."""
        buffer, config = self._buffer, self._config
        if config.tool_format is None:
            return
        spellings = config.tool_format.spellings
        starts = tuple(dict.fromkeys(spelling.bot_token for spelling in spellings))
        if not config.tool_format.bot_token or config.json_content:
            for start in starts:  # calls can only come at the very start
                if (yield from self._consume(start)):
                    return (yield from self._parse_calls(start))
            return
        while not self.done:
            space, start = yield from buffer.emit_until(starts, "content")
            if not start:
                return
            self._taken = [space, start]
            yield from self._parse_calls(start)

    def _parse_calls(self, start: str) -> Parse[None]:
        """Parse the consecutive calls that follow the bot_token `start`."""
        buffer = self._buffer
        assert self._config.tool_format
        for form in [f for f in self._config.tool_format.spellings if f.bot_token == start]:
            if (yield from self._consume(form.list_start)):
                break
        while (yield from self._parse_call(form)):
            self._taken = []
            for part in form.call_end.removeprefix("}").split("\n"):
                yield from buffer.consume(part)
            is_last = yield from buffer.consume(form.list_end)
            if not self._config.parallel_tool_calls:
                self.done = True
                return
            if form.separator == "\n" and isinstance(form.syntax, Literals):
                yield from buffer.consume(",")  # as Python would have it
            separator = ";" if form.separator is None else form.separator
            if is_last or (not (yield from self._consume(separator)) and form.bot_token):
                yield from buffer.consume("]" if form.list_start else "")  # without its tag
                yield from buffer.skip_newlines()
                return
        buffer.emit("content", "".join(self._taken))

    def _parse_call(self, form: ToolCallFormat) -> Parse[bool]:
        """Parse one call and stream its arguments. Return False if none is next."""
        buffer, syntax = self._buffer, form.syntax
        if form.is_json:
            return (yield from self._parse_json_call(form))
        if not (yield from self._consume(form.name_prefix)):
            return False
        name = yield from self._read_name()
        if form.short_ids and (yield from self._consume("[CALL_ID]")):
            yield from self._read_name()
        if not (name and (yield from self._consume(form.arguments_prefix))):
            return False
        if isinstance(syntax, Parameters):
            parameters = ParameterParser(buffer, syntax, form.call_end, self._config.constrained)
            begins = yield from parameters.begins()
            arguments = parameters.parse(self._config.parameter_types.get(name, ParameterTypes()))
        elif isinstance(syntax, Literals):
            literals = LiteralParser(buffer, syntax)
            begins, arguments = (yield from literals.begins()), literals.parse()
        else:
            self._taken.append((yield from buffer.skip_space()))
            begins = buffer.text.startswith("{")
            arguments = buffer.read_object(partial(buffer.emit, "arguments"))
        if begins:
            buffer.emit("call", name)
            self.truncated = not (yield from arguments)
        return begins

    def _parse_json_call(self, form: ToolCallFormat) -> Parse[bool]:
        buffer = self._buffer
        self._taken.append((yield from buffer.skip_space()))
        if not buffer.text.startswith("{"):
            return False
        while not (header := _JSON_HEADER.match(text := buffer.text[:MAX_HEADER_LENGTH])):
            is_whole = JsonScanner().find_end(text)
            if is_whole or buffer.ended or len(text) == MAX_HEADER_LENGTH:
                # After a bot_token, a JSON object is worth waiting for however long it is.
                return bool(is_whole or form.bot_token) and (yield from self._parse_whole(form))
            yield
        if not self._is_tool_name(header[1], form):
            return False
        buffer.emit("call", header[1])
        buffer.take(header.end())
        self.truncated = not (yield from buffer.read_object(partial(buffer.emit, "arguments")))
        if (yield from buffer.peek("}", ', "')):  # the rest of the call, unless it is left out
            yield from buffer.read_object(len, depth=1)
        return True

    def _parse_whole(self, form: ToolCallFormat) -> Parse[bool]:
        """Parse a JSON call that cannot be streamed.

        Its keys are in another order, or its arguments are missing or written as a string.
        """
        start = len(self._taken)
        yield from self._buffer.read_object(self._taken.append)
        try:
            call = json.loads("".join(self._taken[start:]))
        except (ValueError, RecursionError):
            return False
        arguments = call.get("arguments", call.get("parameters"))
        if arguments is None and form.bot_token:
            arguments = {}
        if not (isinstance(arguments, str | dict) and self._is_tool_name(call.get("name"), form)):
            return False
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        # A JSON escape may have spelled half of a surrogate pair.
        name, arguments = (t.encode(errors="replace").decode() for t in (call["name"], arguments))
        self._buffer.emit("call", name)
        self._buffer.emit("arguments", arguments)
        return True

    def _is_tool_name(self, name: object, form: ToolCallFormat) -> bool:
        """After a bot_token any name counts, so that the client can report an unknown tool."""
        if not (name and isinstance(name, str)):
            return False
        return bool(form.bot_token) or name in self._config.tool_names

    def _consume(self, literal: str) -> Parse[bool]:
        taken = yield from self._buffer.consume(literal)
        self._taken.append(taken or "")
        return taken is not None

    def _read_name(self) -> Parse[str]:
        self._taken.append((yield from self._buffer.skip_space()))
        self._taken.append((yield from self._buffer.read_while(_NAME, MAX_HEADER_LENGTH)))
        return self._taken[-1]
