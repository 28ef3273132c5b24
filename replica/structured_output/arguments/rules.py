"""Writes a normalized schema as rules for arguments in tags, or in literals.

All that the rules allow is parsed into arguments that the schema accepts.
"""

import json
import re
from abc import ABC, abstractmethod

from replica.structured_output.arguments import strings
from replica.structured_output.arguments.branches import Branch, Branches, all_of, exactly
from replica.structured_output.lark import ANY_TEXT, Lark, json_rule, one_of, string
from replica.structured_output.normalize import SchemaError
from replica.structured_output.rewrites import Schema
from replica.text.formats.parsers.buffer import MAX_HEADER_LENGTH
from replica.text.formats.parsers.parameters import KEY
from replica.text.formats.syntax import Literals, Parameters
from replica.text.formats.value_types import CONSTANTS, FIRST_CHARACTERS, ParameterTypes, ValueType

_OTHER_KEY = "/[a-zA-Z0-9_.$-]{1,64}/"
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\[\\'"nrt])*'/"""
_NUMBERS, _COLLECTIONS = {"integer", "number"}, {"array", "object"}


class _Rules(ABC):
    _comma, _is_sorted = "", False

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root, self._branches = lark, root, Branches(root)

    def arguments(self) -> str:
        branches = [b for b in self._expand(self._root) if "object" in b.kinds]
        return _any([self._object(branch) for branch in branches])

    @abstractmethod
    def _member(self, name: str | None, key: str, schema: Schema) -> str:
        """A key and its value. `key` is an expression for the name, which is None if unlisted."""

    def _object(self, branch: Branch) -> str:
        lark, members = self._lark, branch.members()
        comma, first, rest = lark.literal(self._comma), "", ""
        if members.fewest_others or (
            members.most_others != 0 and self._branches.of(members.others)
        ):
            key = [_OTHER_KEY, *map(strings.matching, members.other_names)]
            key += [f"~{one_of([*map(string, members.listed)])}"] if members.listed else []
            other = lark.rule(self._member(None, " & ".join(key), members.others))
            more = "" if members.most_others is None else members.most_others - 1
            others = other if more == 0 else f"{other} ({comma} {other}){{0,{more}}}"
            times = "" if members.fewest_others else "?"
            first, rest = lark.rule(f"({others}){times}"), lark.rule(f"({comma} {others}){times}")
        # From the end: `first` has the members from here on, and `rest` has a comma before them.
        for name in reversed(sorted(members.listed) if self._is_sorted else members.listed):
            if name in members.required or self._branches.of(members.listed[name]):
                member = lark.rule(self._member(name, string(name), members.listed[name]))
                if name in members.required:
                    first, rest = f"{member} {rest}", f"{comma} {member} {rest}"
                else:
                    first = f"{member} {rest} | {first}" if first else f"({member} {rest})?"
                    rest = f"({comma} {member})? {rest}"
                first, rest = lark.rule(first), lark.rule(rest)
        return first

    def _expand(self, schema: Schema) -> list[Branch]:
        """A schema's branches, with one for each array or object that an enum lists."""
        branches: list[Branch] = []
        for branch in self._branches.of(schema):
            values = branch.values or []
            whole = [value for value in values if isinstance(value, dict | list)]
            rest = [
                {k: v for k, v in n.items() if k not in ("enum", "const")} for n in branch.nodes
            ]
            branches += (Branch((exactly(value), *rest)) for value in whole)
            scalars = [value for value in values if not isinstance(value, dict | list)]
            branches.append(Branch(({"enum": scalars}, *rest)) if whole else branch)
        return branches

    def _json(self, branches: list[Branch], kinds: set[str]) -> list[str]:
        """A rule for the values of these kinds, if the branches have any."""
        typed = [
            all_of([*branch.nodes, {"type": sorted(shared)}])
            for branch in branches
            if (shared := branch.kinds & kinds)
        ]
        if not typed:
            return []
        schema = typed[0] if len(typed) == 1 else {"anyOf": typed}
        return [self._lark.rule(json_rule(self._branches.standalone(schema)))]


class ParameterRules(_Rules):
    def __init__(self, lark: Lark, root: Schema, syntax: Parameters, types: ParameterTypes) -> None:
        """`types` are the parser's."""
        super().__init__(lark, root)
        self._syntax, self._types = syntax, types

    def _member(self, name: str | None, key: str, schema: Schema) -> str:
        lark, syntax, branches = self._lark, self._syntax, self._branches.of(schema)
        if name and not (KEY.fullmatch(name) and name == name[:MAX_HEADER_LENGTH].strip()):
            raise SchemaError(f"this model's tool format cannot spell the name {name!r:.100}")
        close = syntax.value_end + syntax.after
        read_as = self._types.others if name is None else self._types.get(name)
        texts = []
        for branch in (branch for branch in branches if "string" in branch.kinds):
            limits = strings.constraints(branch)
            if not syntax.json_key_end and branch.values is None:
                limits += _unlike_other_kinds(read_as, branches, is_free=not limits)
            # A string that may be anything needs no padding, since a parser removes any.
            text = " & ".join([*limits, strings.without(syntax.value_end)])
            texts.append(lark.lexeme(text, syntax.padding + close if limits else close))
        others = [lark.lexeme(word, syntax.padding + close) for word in _constants(branches)]
        for rule in self._json(branches, _NUMBERS | _COLLECTIONS):
            others.append(f"{rule} {lark.literal(syntax.padding + close)}")
        kinds = (syntax.key_end, texts), (syntax.json_key_end or syntax.key_end, others)
        values = [f"{lark.lexeme(key, end + syntax.padding)} {one_of(v)}" for end, v in kinds if v]
        return f"{lark.literal(syntax.key_start)} {_any(values)}"


class LiteralRules(_Rules):
    def __init__(self, lark: Lark, root: Schema, syntax: Literals) -> None:
        super().__init__(lark, root)
        self._syntax, self._comma, self._is_sorted = syntax, syntax.comma, bool(syntax.quote)
        self._values: dict[str, str] = {}  # rules, by their schemas' JSON

    def _object(self, branch: Branch) -> str:
        return f"{string(self._syntax.start)} {super()._object(branch)} {string(self._syntax.end)}"

    def _member(self, name: str | None, key: str, schema: Schema) -> str:
        lark, quote, assign = self._lark, self._syntax.quote, self._syntax.assign
        if name is None or re.fullmatch(r"[\w.$-]+", name):
            key = lark.lexeme(key, assign)
        elif quote and quote not in name:
            key = f"{lark.literal(quote)} {lark.lexeme(key, quote + assign)}"
        else:
            key = string(json.dumps(name, ensure_ascii=False) + assign)
        return f"{key} {self._value(schema)}"

    def _value(self, schema: Schema) -> str:
        lark, quote = self._lark, self._syntax.quote
        if (text := json.dumps(schema)) in self._values:
            return self._values[text]
        self._values[text] = name = lark.declare()
        branches = self._expand(schema) if quote else self._branches.of(schema)
        values = _constants(branches)
        values += self._json(branches, _NUMBERS if quote else {*_NUMBERS, *_COLLECTIONS, "string"})
        if not quote and any("string" in b.kinds and b.has_only_types for b in branches):
            values.append(_SINGLE_QUOTED)
        for branch in branches if quote else ():
            if "string" in branch.kinds:
                text = " & ".join([*strings.constraints(branch), strings.without(quote)])
                values.append(f"{lark.literal(quote)} {lark.lexeme(text, quote)}")
            if "array" in branch.kinds:
                values.append(self._array(branch))
            if "object" in branch.kinds:
                values.append(self._object(branch))
        return lark.define(name, _any(values))

    def _array(self, branch: Branch) -> str:
        def item(index: int) -> Schema:
            nodes = ((n.get("prefixItems", []), n.get("items", True)) for n in branch.nodes)
            return all_of([first[index] if index < len(first) else rest for first, rest in nodes])

        count = max([1, *map(len, branch.each("prefixItems"))])  # of items with rules of their own
        fewest, comma = int(max(branch.each("minItems"), default=0)), string(self._comma)
        barred = [index for index in range(count + 1) if not self._branches.of(item(index))]
        most = min(map(int, [*branch.each("maxItems"), *barred]), default=None)
        if most is not None and most < fewest:
            raise SchemaError("no value satisfies it")
        items = ""
        if most is None or most > count:
            times = f"{max(fewest - count, 0)},{'' if most is None else most - count}"
            items = f"({comma} {self._value(item(count))}){{{times}}}"
        for index in reversed(range(count if most is None else min(count, most))):
            items = f"{comma if index else ''} {self._value(item(index))} {items}"
            items = self._lark.rule(items if index < fewest else f"({items})?")
        return f'"[" {items} "]"'


def _unlike_other_kinds(read_as: ValueType, branches: list[Branch], is_free: bool) -> list[str]:
    """Keep a bare string from being parsed as another value, unless that is valid too."""
    limits = []
    for kind in sorted(read_as.kinds - {"string"}):
        allowing = [branch for branch in branches if kind in branch.kinds]
        if kind in CONSTANTS and not allowing:
            limits.append(f"~{one_of([*map(string, CONSTANTS[kind])])}")
        # The lexer would also take such a value for the start of a string, and not go back.
        elif kind not in CONSTANTS and not (is_free and any(b.has_only_types for b in allowing)):
            limits.append(f"~({one_of([*map(string, FIRST_CHARACTERS[kind])])} {ANY_TEXT})")
    return limits


def _constants(branches: list[Branch]) -> list[str]:
    kinds = [kind for kind in CONSTANTS if any(kind in branch.kinds for branch in branches)]
    return [string(spelling) for kind in kinds for spelling in CONSTANTS[kind]]


def _any(alternatives: list[str]) -> str:
    if not alternatives:
        raise SchemaError("no value satisfies it")
    return one_of([alternative or string("") for alternative in alternatives])
