"""A custom tool's input, read as it streams from the arguments of the model's call."""

import json
import re
from contextlib import suppress

from serve_app.api.bodies import read_json

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING_LENGTH = 64
_HEX, _HIGH = "[0-9a-fA-F]", r"u[dD][89abAB][0-9a-fA-F]{2}"  # the first half of a surrogate pair
_MARK = re.compile(
    rf'(?P<end>")|(?P<cut>(?:\\{_HIGH})?\\(?:u{_HEX}{{0,3}})?\Z|\\{_HIGH}\Z)'
    rf'|\\{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\["\\/bfnrt]'
)


class InputReader:
    def __init__(self) -> None:
        self._unread: list[str] = []
        self._state = "opening"  # then "string" and "ended", or else "other"

    def add(self, arguments: str) -> str:
        """Take more of the arguments, and return the input that is now certain."""
        self._unread.append(arguments)
        if self._state == "opening":
            text = "".join(self._unread)
            if opening := _OPENING.match(text):
                self._state, self._unread = "string", [text[opening.end() :]]
            elif len(text) > _MAX_OPENING_LENGTH:
                self._state = "other"
        return self._read_string() if self._state == "string" else ""

    def finish(self) -> str:
        """The rest. Arguments of another shape are passed on whole, for the tool to judge."""
        if self._state in ("string", "ended"):
            return ""
        text = "".join(self._unread)
        with suppress(ValueError):
            if isinstance(given := read_json(text.encode()).get("input"), str):
                return given
        return text

    def _read_string(self) -> str:
        text, read, position = "".join(self._unread), [], 0
        self._unread = []
        for mark in _MARK.finditer(text):
            read.append(text[position : mark.start()])
            position = mark.end()
            if mark["end"]:
                self._state, position = "ended", len(text)
                break
            if mark["cut"]:
                self._unread = [mark[0]]
            else:
                read.append(json.loads(f'"{mark[0]}"').encode(errors="replace").decode())
        return "".join([*read, text[position:]])
