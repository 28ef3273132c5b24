"""Turns keys and values between tags into a JSON object, as they stream."""

import json
import re
from functools import partial

from replica.text.formats.parsers.buffer import (
    MAX_HEADER_LENGTH,
    JsonScanner,
    Parse,
    TextBuffer,
    words,
)
from replica.text.formats.syntax import Parameters
from replica.text.formats.value_types import NOT_STRING, STRING, ParameterTypes, ValueType

KEY = re.compile(r'[^<>"\n]*')
_LONGEST_CONSTANT = len("false")
_json = partial(json.dumps, ensure_ascii=False)


class ParameterParser:
    def __init__(
        self, buffer: TextBuffer, syntax: Parameters, call_end: str, constrained: bool
    ) -> None:
        self._buffer, self._syntax = buffer, syntax
        # Qwen's models may leave out a value's closing tag, and go on to one of these.
        lenient = syntax.padding and not constrained
        self._unclosed = ["\n" + syntax.key_start, "\n" + call_end] if lenient else []
        self._unseen: set[str] = set()  # of the listed parameters
        # What may follow a parameter. Models leave out either of a call's closing tags.
        self._next = syntax.key_start, *(call_end.split("\n"))

    def begins(self) -> Parse[bool]:
        return (yield from self._buffer.peek(*self._next))

    def parse(self, types: ParameterTypes) -> Parse[bool]:
        """Return whether the arguments were complete."""
        buffer, syntax, comma = self._buffer, self._syntax, ""
        buffer.emit("arguments", "{")
        self._unseen = set(types.listed)
        while taken := (yield from buffer.consume(syntax.key_start)):
            key = yield from buffer.read_while(KEY, MAX_HEADER_LENGTH)
            if (yield from buffer.consume(syntax.key_end)):
                value_type = STRING if syntax.json_key_end else types.get(key.strip())
            elif (yield from buffer.consume(syntax.json_key_end)):
                value_type = NOT_STRING
            else:
                buffer.put_back(taken + key)
                return False
            buffer.emit("arguments", f"{comma}{_json(key.strip())}: ")
            comma = ", "
            self._unseen.discard(key.strip())
            if not (yield from self._parse_value(_Value(buffer, value_type))):
                return False
        if complete := (yield from self.begins()):
            buffer.emit("arguments", "}")
        return complete

    def _parse_value(self, value: "_Value") -> Parse[bool]:
        buffer, padding, end = self._buffer, self._syntax.padding, self._syntax.value_end
        if (yield from buffer.starts_with(padding)):
            buffer.take(len(padding))
        tags = padding + end, end, *self._unclosed
        while tag := (yield from buffer.read_until(tags, value.write)):
            if tag in self._unclosed:
                if ends := tag != self._unclosed[0] or (yield from self._is_unseen_key_next()):
                    buffer.put_back(tag)
            else:  # a value may spell the tag, as a file of XML does
                ends = not (tag == end and value.in_json_string) and (yield from self._ends_value())
            if ends:
                value.close()
                return True
            value.write(tag)
        value.cut()
        return False

    def _is_unseen_key_next(self) -> Parse[bool]:
        key = yield from self._buffer.read_while(KEY, MAX_HEADER_LENGTH)
        self._buffer.put_back(key)
        return key in self._unseen

    def _ends_value(self) -> Parse[bool]:
        if (yield from self.begins()):
            return True
        rest = "".join(self._buffer.text.split())
        return self._buffer.ended and any("".join(words(n)).startswith(rest) for n in self._next)


class _Value:
    """Streams a value once it can only be a string. Any other is held until it is whole."""

    def __init__(self, buffer: TextBuffer, value_type: ValueType) -> None:
        self._emit, self._type = partial(buffer.emit, "arguments"), value_type
        self._held: list[str] = []
        self._start, self._is_streaming = "", False
        self._scanner, self._is_one_line = JsonScanner(), True

    @property
    def in_json_string(self) -> bool:
        return "string" not in self._type.kinds and self._is_one_line and self._scanner.in_string

    def write(self, text: str) -> None:
        if self._is_streaming:
            return self._emit(_json(text)[1:-1])
        self._held.append(text)
        self._start += text[: _LONGEST_CONSTANT + 1 - len(self._start)]
        self._scanner.find_end(text, stop=False)
        self._is_one_line &= "\n" not in text
        if self._type.is_string(self._start):
            self._is_streaming = True
            self._emit(_json("".join(self._held))[:-1])

    def close(self) -> None:
        self._emit('"' if self._is_streaming else self._type.to_json("".join(self._held)))

    def cut(self) -> None:
        if not self._is_streaming:
            self._emit("".join(self._held))
