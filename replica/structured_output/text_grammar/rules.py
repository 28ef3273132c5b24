"""A grammar as numbered rules, into which both syntaxes are read."""

from typing import NamedTuple, TypeAlias


class GrammarError(ValueError):
    """The message is a clause for the user."""


class CharClass(NamedTuple):
    """One character."""

    pattern: str  # in Rust's syntax, with its brackets
    ignore_case: bool = False

    @classmethod
    def between(cls, first: str, last: str, ignore_case: bool = False) -> "CharClass":
        return cls(rf"[\x{{{ord(first):x}}}-\x{{{ord(last):x}}}]", ignore_case)


Atom: TypeAlias = str | CharClass | int  # a literal text, a character, or a rule's number


class Repeat(NamedTuple):
    atom: Atom
    least: int = 1
    most: int | None = 1  # None: no limit


Rule: TypeAlias = list[list[Repeat]]  # its alternatives
COUNT = "[0-9]{1,9}"  # of a repetition
OPERATORS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


class Grammar(NamedTuple):
    rules: list[Rule]
    start: int
    terminals: set[int]  # the rules that the lexer matches whole, as it does texts and characters


class RuleBuilder:
    """Takes an expression from left to right. Each group becomes a rule, so nothing recurses."""

    def __init__(self, rules: list[Rule]) -> None:
        self._rules = rules
        self._open: list[Rule] = [[[]]]

    @property
    def depth(self) -> int:
        return len(self._open) - 1

    @property
    def at_start(self) -> bool:
        return not self._open[-1][-1]

    def add(self, atom: Atom, least: int = 1, most: int | None = 1) -> None:
        self._open[-1][-1].append(Repeat(atom, least, most))

    def repeat(self, least: int, most: int | None) -> None:
        """Applies to what was added last."""
        if self.at_start:
            raise GrammarError("a repetition has nothing to repeat")
        if most is not None and most < least:
            raise GrammarError(f"a repetition goes from {least} down to {most}")
        last = self._open[-1][-1].pop()
        self.add(last.atom if last[1:] == (1, 1) else self._store([[last]]), least, most)

    def next_alternative(self) -> None:
        self._open[-1].append([])

    def open_group(self) -> None:
        self._open.append([[]])

    def close_group(self) -> None:
        if not self.depth:
            raise GrammarError("a group is closed that was never opened")
        self.add(self._store(self._open.pop()))

    def finish(self) -> int:
        """The number of the whole expression's rule."""
        if self.depth:
            raise GrammarError("a group is not closed")
        return self._store(self._open[0])

    def _store(self, rule: Rule) -> int:
        self._rules.append(rule)
        return len(self._rules) - 1
