"""Turns arguments written as in Python, or in Gemma's notation, into JSON as they stream."""

import json
import re
import sys
from functools import partial

from replica.text.formats.parsers.buffer import Parse, TextBuffer
from replica.text.formats.syntax import Literals
from replica.text.formats.value_types import CONSTANTS

_WORD = re.compile(r"""[^,:=()\[\]{}"'<]*""")
_BARE_WORD = re.compile(r"[^,\[\]{}<\"]*")  # where no other punctuation has a meaning
_PYTHON_FLOAT = re.compile(r"-?(\.[0-9]+|[0-9]+\.)")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]*")
_CONSTANTS = {spelling: kind for kind, spellings in CONSTANTS.items() for spelling in spellings}
_CLOSERS = {"{": "}", "[": "]", "(": "]"}
_HEX_ESCAPES = {"x": 2, "u": 4, "U": 8}


class LiteralParser:
    """Nothing is dropped, so what is no valid literal gives JSON that is not valid either."""

    def __init__(self, buffer: TextBuffer, syntax: Literals) -> None:
        self._buffer, self._syntax = buffer, syntax
        self._emit = partial(buffer.emit, "arguments")

    def begins(self) -> Parse[bool]:
        return (yield from self._buffer.starts_with(self._syntax.start))

    def parse(self) -> Parse[bool]:
        """Return whether the arguments were complete."""
        buffer, closers, previous = self._buffer, ["}"], "{"
        buffer.take(len(self._syntax.start))
        self._emit("{")
        while closers:
            yield from buffer.skip_space()
            if not (symbol := buffer.text[:1]):
                return False
            if previous == "," and symbol not in ")]}":  # JSON has no trailing commas
                self._emit(", ")
            if symbol in ",:=()[]{}":
                buffer.take(1)
            if symbol in _CLOSERS:
                closers.append(_CLOSERS[symbol])
                self._emit("{" if symbol == "{" else "[")
            elif symbol in ")]}":
                self._emit(closers.pop())
            elif symbol in ":=":
                self._emit(": ")
            elif symbol != ",":
                is_key = closers[-1] == "}" and previous in "{,"
                if not (yield from self._parse_scalar(is_key, len(closers) == 1)):
                    return False
            previous = symbol
        return True

    def _parse_scalar(self, is_key: bool, is_parameter: bool) -> Parse[bool]:
        buffer, quote = self._buffer, self._syntax.quote
        if buffer.text[0] in "\"'":
            is_triple = not quote and (yield from buffer.starts_with(buffer.text[0] * 3))
            return (yield from self._parse_string(buffer.take(3 if is_triple else 1)))
        if quote and (yield from buffer.starts_with(quote)):
            buffer.take(len(quote))
            self._emit('"')
            closed = yield from buffer.read_until((quote,), self._emit_text)
            self._emit('"' if closed else "")
            return bool(closed)
        word = buffer.take(1) + (yield from buffer.read_while(_BARE_WORD if quote else _WORD))
        if quote and is_key and ":" in word:
            # Keys have no quotes, and may have colons. The value's first part has been read too.
            key, _, value = word.rpartition(":")
            if is_parameter or (value.strip() and not _literal(value.strip())):
                key, _, value = word.partition(":")
            word = key
            buffer.put_back(f":{value}")
        word = word.strip()
        self._emit((not is_key and _literal(word)) or f'"{_escape(word)}"')
        return True

    def _parse_string(self, quote: str) -> Parse[bool]:
        buffer = self._buffer
        self._emit('"')
        while mark := (yield from buffer.read_until((quote, "\\"), self._emit_text)):
            if mark == "\\":
                yield from self._parse_escape()
            # Some of LFM2's templates do not escape an apostrophe.
            elif quote != "'" or (yield from buffer.peek(*",:)]}")):
                self._emit('"')
                return True
            else:
                self._emit(quote)
        return False

    def _parse_escape(self) -> Parse[None]:
        buffer = self._buffer
        while not (buffer.text or buffer.ended):
            yield
        if length := _HEX_ESCAPES.get(letter := buffer.take(1), 0):
            digits = yield from buffer.read_while(_HEX, length)
            if len(digits) < length or (code := int(digits, 16)) > sys.maxunicode:
                self._emit_text(f"\\{letter}{digits}")
            else:
                self._emit(json.dumps(chr(code))[1:-1])
        elif letter and letter in '"\\/bfnrt':
            self._emit(f"\\{letter}")
        else:
            self._emit_text(letter if letter == "'" else f"\\{letter}")

    def _emit_text(self, text: str) -> None:
        self._emit(_escape(text))


def _literal(word: str) -> str:
    """The JSON of a constant or a number, or "" if the word is neither."""
    if _PYTHON_FLOAT.fullmatch(word):
        return repr(float(word))
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word, "")


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
