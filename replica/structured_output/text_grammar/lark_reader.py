"""Reads the part of llguidance's Lark syntax that describes plain text."""

import json
import re
from collections.abc import Iterator

from replica.structured_output.text_grammar.regex_reader import read_regex
from replica.structured_output.text_grammar.rules import (
    COUNT,
    OPERATORS,
    Atom,
    CharClass,
    Grammar,
    GrammarError,
    Repeat,
    Rule,
    RuleBuilder,
)

_NAME = r"_*[A-Za-z](?:\w|-(?!>))*+"
_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"""(?P<skip>[ \t\r]+|(?:\#|//).*)
    | (?P<newline>\n)
    | %import\ +common\ *(?:\.(?P<imported>\w+)(?:\ *->\ *(?P<alias>\w+))?|\((?P<listed>[\w\s,]*)\))
    | (?P<ignore>%ignore\b)
    | [?!]{{0,2}}(?P<defined>{_NAME})(?:\.-?[0-9]+)?\ *:
    | (?P<label>->\ *{_NAME})
    | (?P<name>{_NAME})
    | (?P<first>{_STRING})\ *\.\.\ *(?P<last>{_STRING})
    | (?P<string>{_STRING})(?P<any_case>i\b)?
    | /(?P<regex>(?:\\.|[^/\\])++)/(?P<flags>[imsux]*)
    | ~\ *(?P<times>{COUNT})(?:\ *\.\.\ *(?P<up_to>{COUNT}))?
    | \{{\ *(?=[0-9,])(?P<least>{COUNT})?\ *(?P<comma>,\ *(?P<most>{COUNT})?)?\ *\}}
    | [?*+|()\[\]]""",
    re.VERBOSE | re.ASCII,
)
_FLOAT = r"[0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "_EXP": "[eE][+-]?[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?({_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


def read_lark(definition: str) -> Grammar:
    return _Reader().read(definition)


class _Reader:
    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._terminals: set[int] = set()
        self._numbers: dict[str, int] = {}  # a name's rule is empty until it is defined
        self._ignored: Rule = []

    def read(self, definition: str) -> Grammar:
        start, statements = self._number("start"), list(_statements(definition))
        # A rule's terminals are read with what may be ignored after them, so that comes first.
        for head, *body in sorted(statements, key=lambda tokens: not tokens[0]["ignore"]):
            if head["ignore"]:
                self._ignored.append([Repeat(self._expression(body, None))])
            elif name := head["defined"]:
                self._define(name, self._expression(body, None if name.isupper() else self._gap()))
            elif body or not head[0].startswith("%import"):
                raise _unexpected(definition, (body or [head])[0].start())
            else:
                for name in re.findall(r"\w+", head["imported"] or head["listed"]):
                    if name not in _COMMON:
                        raise GrammarError(f"there is no common.{name:.80}")
                    self._define(head["alias"] or name, read_regex(_COMMON[name], "", self._rules))
        for name, number in self._numbers.items():
            if not self._rules[number]:
                raise GrammarError(f"{name:.80} is not defined")
        return Grammar(self._rules, start, self._terminals)

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self._rules)
            self._rules.append([])
            if name.isupper():
                self._terminals.add(self._numbers[name])
        return self._numbers[name]

    def _define(self, name: str, body: int) -> None:
        if rule := self._rules[self._number(name)]:
            raise GrammarError(f"{name:.80} is defined twice")
        rule.append([Repeat(body)])

    def _gap(self) -> int | None:
        if not self._ignored:
            return None
        self._rules[number := self._number("%IGNORE")] = self._ignored
        return number

    def _expression(self, tokens: list[re.Match[str]], gap: int | None) -> int:
        """`gap` is the rule of what may be repeated after each terminal."""
        builder, closers = RuleBuilder(self._rules), []
        for token in tokens:
            text = token[0]
            if text in ("(", "["):
                builder.open_group()
                closers.append(")" if text == "(" else "]")
            elif closers and text == closers[-1]:
                builder.close_group()
                if closers.pop() == "]":
                    builder.repeat(0, 1)
            elif text == "|":
                builder.next_alternative()
            elif text in OPERATORS or text[0] in "~{":
                builder.repeat(*OPERATORS.get(text) or _counts(token))
            elif token["label"]:
                continue
            elif gap is None or (token["name"] and not text.isupper()):
                builder.add(self._atom(token))
            else:
                builder.open_group()
                builder.add(self._atom(token))
                builder.add(gap, 0, None)
                builder.close_group()
        return builder.finish()

    def _atom(self, token: re.Match[str]) -> Atom:
        if token["name"]:
            return self._number(token["name"])
        if token["regex"]:
            self._terminals.add(number := read_regex(token["regex"], token["flags"], self._rules))
            return number
        if token["any_case"]:
            characters = (CharClass.between(c, c, True) for c in _text(token["string"]))
            self._terminals.add(number := len(self._rules))
            self._rules.append([[*map(Repeat, characters)]])
            return number
        if token["string"]:
            return _text(token["string"])
        if (
            token["first"]
            and len(a := _text(token["first"])) == len(b := _text(token["last"])) == 1
        ):
            return CharClass.between(a, b)
        raise _unexpected(token.string, token.start())


def _statements(definition: str) -> Iterator[list[re.Match[str]]]:
    """A line goes on with the statement before it, unless it begins a definition or a directive."""
    statement: list[re.Match[str]] = []
    position, begins_line = 0, True
    while position < len(definition):
        if not (token := _TOKEN.match(definition, position)):
            raise _unexpected(definition, position)
        position = token.end()
        if token["skip"] or token["newline"]:
            begins_line |= bool(token["newline"])
            continue
        if statement and begins_line and (token["defined"] or token[0][0] == "%"):
            yield statement
            statement = []
        statement.append(token)
        begins_line = False
    if statement:
        yield statement


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    if token["times"]:
        return int(token["times"]), int(token["up_to"] or token["times"])
    most = token["most"] if token["comma"] else token["least"]
    return int(token["least"] or 0), int(most) if most else None


def _text(quoted: str) -> str:
    try:
        return str(json.loads(quoted, strict=False).encode().decode())
    except ValueError:
        raise GrammarError(f"the string {quoted:.80} has a bad escape") from None


def _unexpected(definition: str, position: int) -> GrammarError:
    line = definition.count("\n", 0, position) + 1
    found = definition[position : position + 24].partition("\n")[0]
    return GrammarError(f"line {line} cannot be read from {found!r}")
