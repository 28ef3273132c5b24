r"""Writes a user's grammar out again from its rules, so that none of its syntax reaches ours.

llguidance's lexer is greedy and never goes back, so a terminal can take the start of what follows.
In a JSON string, `/.*/` takes the backslash of a `\n`, since `\"` could go on, and then fails. In a
raw input it takes the closing tag. So each terminal has a second form that includes that backslash
or tag, and each rule has a form for each state before and after it: in step, or so far ahead.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from replica.errors import RequestError
from replica.structured_output.lark import string
from replica.structured_output.text_grammar.lark_reader import read_lark
from replica.structured_output.text_grammar.regex_reader import read_regex
from replica.structured_output.text_grammar.rules import Atom, Grammar, GrammarError, Repeat, Rule
from replica.structured_output.text_grammar.terminals import BACKSLASH, TerminalWriter
from replica.text.messages import TextGrammar

_STATES = _IN_STEP, _AHEAD = 0, 1
# With forcing, a worker would spell out all of a text such as `"a"{999999999}` in one step.
_OPTIONS = '%llguidance {"no_forcing": true}'


class _Production(NamedTuple):
    head: str
    body: list[str]  # names: those of terminals are in capitals


def embed(grammar: TextGrammar, tool: str, json_escaped: bool, end: str = "") -> str:
    """The body of a Lark rule that matches the tool's input, and shares no name with other rules.

    With `json_escaped`, it matches the input as it stands between the quotes of a JSON string.
    Otherwise it also matches `end`: the text that closes the input, up to any special token.
    Like compiling, this belongs in the sandbox.
    """
    try:
        return _Writer(_read(grammar), json_escaped, "" if json_escaped else end).write()
    except GrammarError as error:
        reason = f"The grammar of the tool {tool} is not supported: {error}."
        raise RequestError(reason, "tools") from None


def _read(grammar: TextGrammar) -> Grammar:
    if grammar.syntax == "lark":
        return read_lark(grammar.definition)
    rules: list[Rule] = []
    start = read_regex(grammar.definition, "", rules)
    return Grammar(rules, start, {start})


class _Writer:
    def __init__(self, grammar: Grammar, json_escaped: bool, end: str) -> None:
        self._grammar, self._json_escaped, self._end = grammar, json_escaped, end
        self._terminals = TerminalWriter(grammar, json_escaped)
        self._productions: list[_Production] = []
        self._symbols: dict[Atom, int] = {}
        self._waiting: list[Atom] = []
        self._num_symbols = 0

    def write(self) -> str:
        start = self._symbol(self._grammar.start)
        while self._waiting:
            self._expand(self._waiting.pop())
        end = [self._terminals.define(string(self._end))] if self._end else []
        self._productions.append(_Production("start", [_name(start, _IN_STEP, _IN_STEP), *end]))
        if end:
            self._productions.append(_Production("start", [_name(start, _IN_STEP, _AHEAD)]))
        if "start" not in (bodies := _productive(self._productions)):
            raise GrammarError("no text matches it")
        rules = (f"{head}: {' | '.join(bodies[head])}" for head in bodies)
        return "\n".join(["%lark {", _OPTIONS, *rules, *self._terminals.lines(), "}"])

    def _symbol(self, atom: Atom) -> int:
        if atom not in self._symbols:
            self._symbols[atom] = self._new_symbol()
            self._waiting.append(atom)
        return self._symbols[atom]

    def _new_symbol(self, *alternatives: list[int]) -> int:
        symbol = self._num_symbols = self._num_symbols + 1
        for sequence in alternatives:
            self._add(symbol, sequence)
        return symbol

    def _expand(self, atom: Atom) -> None:
        symbol = self._symbols[atom]
        if isinstance(atom, int) and atom not in self._grammar.terminals:
            for sequence in self._grammar.rules[atom]:
                self._add(symbol, [*map(self._repeated, sequence)])
            return
        if self._terminals.write(atom).nullable:
            self._add(symbol, [])
        for before, after, definition in self._forms(atom) if atom != "" else ():
            body = [self._terminals.define(definition)]
            self._productions.append(_Production(_name(symbol, before, after), body))

    def _forms(self, atom: Atom) -> Iterator[tuple[int, int, str]]:
        """A terminal's definitions, each with the states before and after it."""
        whole, tail, _ = self._terminals.write(atom)
        if self._json_escaped:
            for before, text in (_IN_STEP, whole), (_AHEAD, tail):
                if text:
                    yield from ((before, _IN_STEP, text), (before, _AHEAD, f"{text} {BACKSLASH}"))
        elif self._end and not isinstance(atom, str):
            end, tag = string(self._end), self._end.strip()
            without_end = f"({whole} & ~(/(?s:.*)/ {string(tag)} /(?s:.*)/))" if tag else whole
            yield _IN_STEP, _IN_STEP, without_end
            # Only where it would take the tag's first character, with which others may begin.
            greedy = f"{self._terminals.prefixes(atom)} {string(self._end[1:])}"
            yield _IN_STEP, _AHEAD, f"{without_end} {end} & {greedy}"
        else:
            yield _IN_STEP, _IN_STEP, whole

    def _add(self, symbol: int, sequence: list[int]) -> None:
        """Add an alternative, in pairs, since it has a form for each state between its symbols."""
        first = sequence[:1]
        for middle in sequence[1:-1]:
            first = [self._new_symbol([*first, middle])]
        sequence = first + sequence[1:][-1:]
        for states in product(_STATES, repeat=len(sequence) + 1):
            body = [
                _name(each, *ends) for each, ends in zip(sequence, pairwise(states), strict=True)
            ]
            self._productions.append(_Production(_name(symbol, states[0], states[-1]), body))

    def _repeated(self, repeat: Repeat) -> int:
        atom, least, most = repeat
        once = self._symbol(atom)
        if most is None:
            loop = self._new_symbol(self._exactly(once, least))
            self._add(loop, [loop, once])
            return loop
        sequence = self._exactly(once, least) + self._at_most(once, most - least)
        return once if sequence == [once] else self._new_symbol(sequence)

    def _exactly(self, symbol: int, count: int) -> list[int]:
        if count < 2:
            return [symbol] * count
        return self._exactly(self._new_symbol([symbol] * 2), count // 2) + [symbol] * (count % 2)

    def _at_most(self, symbol: int, count: int) -> list[int]:
        """There is one way to match each number, and the size is logarithmic."""
        if count % 2:
            pairs = self._at_most(self._new_symbol([symbol] * 2), count // 2) if count > 1 else []
            return [*pairs, self._new_symbol([], [symbol])]
        return [self._new_symbol([], [symbol, *self._at_most(symbol, count - 1)])] if count else []


def _name(symbol: int, before: int, after: int) -> str:
    return f"r{symbol}_{before}{after}"


def _productive(productions: list[_Production]) -> dict[str, list[str]]:
    """The alternatives that match some text, by rule. llguidance would let a model enter others."""
    missing = [{name for name in body if name.islower()} for _, body in productions]
    users, bodies = defaultdict(list), defaultdict(list)
    for index, names in enumerate(missing):
        for name in names:
            users[name].append(index)
    ready = [index for index, names in enumerate(missing) if not names]
    for index in ready:  # which grows
        head, body = productions[index]
        bodies[head].append(" ".join(body) or '""')
        for user in users.pop(head, ()):
            missing[user].remove(head)
            if not missing[user]:
                ready.append(user)
    return bodies
