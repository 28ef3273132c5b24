"""The text that is not yet parsed, with the steps that all parsers are made of."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from replica.text.detokenizer import partial_match

Kind: TypeAlias = Literal["content", "reasoning", "call", "arguments"]
_T = TypeVar("_T")
Parse: TypeAlias = Generator[None, None, _T]  # yields when it needs more text

MAX_HEADER_LENGTH = 256  # of a name, a key, or all that comes before a JSON call's arguments
_WORD_BOUNDARY = re.compile(r"\s+|(?<=>)(?=<)")
_JSON_PUNCTUATION = re.compile(r'\\.?|["{}]', re.S)


class Piece(NamedTuple):
    """A delta of parsed output. A tool call is a `call` piece and then its `arguments` pieces."""

    kind: Kind
    text: str  # for a `call`, the function's name


class TextBuffer:
    """`text` stays short: what must be held for long is held in lists, so the cost is linear."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False  # no more text will come
        self.pieces: list[Piece] = []  # not yet returned

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.pieces.append(Piece(kind, text))

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def read_while(self, pattern: re.Pattern[str], limit: int | None = None) -> Parse[str]:
        """Take a run of the characters that `pattern` repeats."""
        parts, length = [], 0
        while True:
            end = len(self.text) if limit is None else limit - length
            match = pattern.match(self.text, 0, end)
            parts.append(self.take(match.end() if match else 0))
            length += len(parts[-1])
            if self.text or self.ended:
                return "".join(parts)
            yield

    def skip_space(self, pattern: re.Pattern[str] = re.compile(r"\s*")) -> Parse[str]:
        return (yield from self.read_while(pattern))

    def skip_newlines(self, pattern: re.Pattern[str] = re.compile(r"\n*")) -> Parse[str]:
        return (yield from self.read_while(pattern))

    def starts_with(self, text: str) -> Parse[bool]:
        while len(self.text) < len(text) and text.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(text)

    def consume(self, literal: str) -> Parse[str | None]:
        """Take `literal`, with any whitespace before its words and tags. None if it is not next."""
        taken = ""
        for word in words(literal):
            taken += yield from self.skip_space()
            if not (yield from self.starts_with(word)):
                self.put_back(taken)
                return None
            taken += self.take(len(word))
        return taken

    def peek(self, *literals: str) -> Parse[bool]:
        """Whether one of these is next."""
        for literal in literals:
            if (taken := (yield from self.consume(literal))) is not None:
                self.put_back(taken)
                return True
        return False

    def read_until(self, tags: tuple[str, ...], write: Callable[[str], object]) -> Parse[str]:
        """Pass on the text before the first of `tags`. Take and return that, or "" at the end."""
        while not (match := _any_of(tags).search(self.text)):
            if self.ended:
                write(self.take(len(self.text)))
                return ""
            write(self.take(min(partial_match(self.text, tag) for tag in tags)))
            yield
        write(self.take(match.start()))
        return self.take(len(match[0]))

    def emit_until(self, tags: tuple[str, ...], kind: Kind) -> Parse[tuple[str, str]]:
        """Emit text up to a tag. Return the whitespace before that tag, and the tag or ""."""
        space: list[str] = []

        def write(text: str) -> None:
            if visible := text.rstrip():
                self.emit(kind, "".join(space) + visible)
                space.clear()
            space.append(text[len(visible) :])

        if tag := (yield from self.read_until(tags, write)):
            return "".join(space), tag
        self.emit(kind, "".join(space))
        return "", ""

    def emit_rest(self, kind: Kind) -> Parse[None]:
        while True:
            self.emit(kind, self.take(len(self.text)))
            if self.ended:
                return
            yield

    def read_object(self, write: Callable[[str], object], depth: int = 0) -> Parse[bool]:
        """Pass on a JSON object that has `depth` braces open already. Return whether it closed."""
        scanner = JsonScanner(depth)
        while True:
            end = scanner.find_end(self.text)
            write(self.take(end or len(self.text)))
            if end or self.ended:
                return bool(end)
            yield


class JsonScanner:
    """Follows JSON that comes in parts."""

    def __init__(self, depth: int = 0) -> None:
        self.in_string = False
        self._depth = depth
        self._in_escape = False  # the last part ended on a backslash

    def find_end(self, text: str, stop: bool = True) -> int | None:
        """Scan the next part. Return the index after the object's closing brace, if it is there."""
        start = int(self._in_escape)
        self._in_escape &= not text
        for match in _JSON_PUNCTUATION.finditer(text, start):
            symbol = match[0]
            self._in_escape = symbol == "\\"
            self.in_string ^= symbol == '"'
            if stop and not self.in_string and symbol in "{}":
                self._depth += 1 if symbol == "{" else -1
                if not self._depth:
                    return match.end()
        return None


@cache
def words(literal: str) -> tuple[str, ...]:
    """The parts of a format's literal between which models vary the whitespace."""
    return tuple(filter(None, _WORD_BOUNDARY.split(literal)))


@cache
def _any_of(tags: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tags)))
