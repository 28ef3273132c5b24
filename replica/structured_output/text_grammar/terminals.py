"""Writes a grammar's terminals, for text that is raw or inside a JSON string."""

import json
import re
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, NamedTuple

from replica.structured_output.lark import string
from replica.structured_output.text_grammar.rules import (
    Atom,
    CharClass,
    Grammar,
    GrammarError,
    Repeat,
)

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_ESCAPED = '"\\' + "".join(map(chr, range(32)))  # in a JSON string
BACKSLASH = r'"\\"'
_NOT_ESCAPED = r'[^"\\\x00-\x1f]'


class Terminal(NamedTuple):
    """Its texts are Lark expressions that can be joined with no brackets."""

    whole: str
    tail: str | None = None  # what follows the backslash, where it begins with a JSON escape
    nullable: bool = False  # it matches the empty text


_EMPTY = Terminal('""', nullable=True)


class TerminalWriter:
    def __init__(self, grammar: Grammar, json_escaped: bool) -> None:
        self._rules, self._json_escaped = grammar.rules, json_escaped
        self._names: dict[str, str] = {}  # by definition
        self._written: dict[int, Terminal] = {}
        self._prefixes: dict[int, str] = {}
        self._order = _parts_first(grammar)
        for number in self._order:
            options = [*map(self._sequence, self._rules[number])]
            self._written[number] = Terminal(
                self.define(" | ".join(option.whole for option in options)),
                self._either([option.tail for option in options]),
                any(option.nullable for option in options),
            )

    def lines(self) -> list[str]:
        return [f"{name}: {definition}" for definition, name in self._names.items()]

    def define(self, definition: str) -> str:
        """Return the name of a terminal with this definition."""
        return self._names.setdefault(definition, f"T{len(self._names)}")

    def write(self, atom: Atom) -> Terminal:
        if isinstance(atom, int):
            return self._written[atom]
        return self._class(atom) if isinstance(atom, CharClass) else self._literal(atom)

    def prefixes(self, atom: Atom) -> str:
        """A terminal for every start of a text that the atom matches."""
        if isinstance(atom, CharClass) or (isinstance(atom, str) and len(atom) < 2):
            return self.define(f"{self.write(atom).whole}?")
        if isinstance(atom, str):
            return self._sequence_prefixes([*map(Repeat, atom)])
        while atom not in self._prefixes:
            number = self._order[len(self._prefixes)]
            options = map(self._sequence_prefixes, self._rules[number])
            self._prefixes[number] = self.define(" | ".join(options))
        return self._prefixes[atom]

    def _sequence_prefixes(self, sequence: list[Repeat]) -> str:
        rest = _EMPTY.whole
        for atom, least, most in (repeat for repeat in reversed(sequence) if repeat.most != 0):
            whole = self._repeat(Repeat(atom, least, most)).whole
            fewer = self._repeat(Repeat(atom, 0, most and most - 1)).whole
            rest = self.define(f"{fewer} {self.prefixes(atom)} | {whole} {rest}")
        return rest

    def _literal(self, text: str) -> Terminal:
        if not self._json_escaped:
            return Terminal(string(text), nullable=not text)
        text = json.dumps(text, ensure_ascii=False)[1:-1]
        return Terminal(string(text), string(text[1:]) if text[:1] == "\\" else None, not text)

    def _class(self, characters: CharClass) -> Terminal:
        pattern = re.sub(r"\\?[/\x00-\x1f]|\\.", _for_lark, characters.pattern)
        members, flags = _escaped_members(pattern), "i" * characters.ignore_case
        tail = self._either([self._literal(member).tail for member in members])
        if not tail:
            return Terminal(self.define(f"/{pattern}/{flags}"))
        plain = f"/[{pattern}&&{_NOT_ESCAPED}]/{flags}"
        return Terminal(self.define(f"{plain} | {BACKSLASH} {tail}"), tail)

    def _sequence(self, sequence: list[Repeat]) -> Terminal:
        items, tail, nullable = [*map(self._repeat, sequence)], None, True
        for item in items:
            tail = self._either([tail and f"{tail} {item.whole}", item.tail if nullable else None])
            nullable &= item.nullable
        return Terminal(" ".join(item.whole for item in items), tail, nullable) if items else _EMPTY

    def _repeat(self, repeat: Repeat) -> Terminal:
        atom, least, most = repeat
        once = self.write(atom)

        def times(least: int, most: int | None) -> str:
            return '""' if most == 0 else f"{once.whole}{{{least},{most or ''}}}"

        if least == most and least <= 1:
            return once if least else _EMPTY
        tail = once.tail and f"{once.tail} {times(max(least - 1, 0), most and most - 1)}"
        return Terminal(times(least, most), tail, once.nullable or not least)

    def _either(self, options: list[str | None]) -> str | None:
        return self.define(" | ".join(filter(None, options))) if any(options) else None


def _parts_first(grammar: Grammar) -> list[int]:
    """The terminals and their parts, in the order in which they can be written."""
    parts, waiting = {}, sorted(grammar.terminals)
    while waiting:
        if (number := waiting.pop()) not in parts:
            atoms = (repeat.atom for sequence in grammar.rules[number] for repeat in sequence)
            parts[number] = [atom for atom in atoms if isinstance(atom, int)]
            waiting += parts[number]
    try:
        return list(TopologicalSorter(parts).static_order())
    except CycleError:
        raise GrammarError("a terminal is recursive, which only a rule may be") from None


def _for_lark(member: re.Match[str]) -> str:
    """A slash would end the regular expression."""
    character = member[0][-1]
    return rf"\x{ord(character):02x}" if character == "/" or character < " " else member[0]


@lru_cache(1024)
def _escaped_members(pattern: str) -> str:
    """The characters of a class that JSON escapes. llguidance is asked, which also checks it."""
    from llguidance import LLMatcher

    matcher = LLMatcher(_bytes(), rf'start: "a" | /[{pattern}&&[\x00-\x7f]]/', log_level=0)
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    if matcher.is_error():
        raise GrammarError(f"the character class {pattern:.80} is not valid")
    return "".join(character for character in _ESCAPED if allowed >> ord(character) & 1)


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
