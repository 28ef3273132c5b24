"""Types the values of formats that write `12` and `"12"` alike, by their parameter's schema."""

import ast
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from replica.structured_output.one_of import allowed_values, properties_of
from replica.structured_output.references import References

# A kind is a JSON type, but that `number` has no integers, and each constant is one of its own.
CONSTANTS = {"true": ("true", "True"), "false": ("false", "False"), "null": ("null", "None")}
FIRST_CHARACTERS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}
_ALL = frozenset(["string", *CONSTANTS, *FIRST_CHARACTERS])
_KINDS = {"boolean": {"true", "false"}, "number": {"number", "integer"}, "none": {"null"}}
_TYPES = {str: "string", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_DEPTH = 60  # of unions and references in a row
_MAX_STRINGS = 32  # every reference to a type copies them


class ValueType(NamedTuple):
    """At least all that a schema allows."""

    kinds: frozenset[str] = _ALL
    strings: frozenset[str] = frozenset()  # that an enum lists, and that look like other kinds

    def is_string(self, start: str) -> bool:
        """Whether a value that begins like this is a string, however it goes on."""
        return "string" in self.kinds and not any(
            start[:1] in FIRST_CHARACTERS[kind]
            if kind in FIRST_CHARACTERS
            else any(spelling.startswith(start) for spelling in CONSTANTS[kind])
            for kind in self.kinds - {"string"}
        )

    def to_json(self, text: str) -> str:
        """A whole value. One that fits none of the other kinds is a string."""
        if text not in self.strings and not self.is_string(text):
            try:
                kind, written = _parse(text.strip())
                if kind in self.kinds or "string" not in self.kinds:
                    return written
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                pass
        return json.dumps(text, ensure_ascii=False)


STRING, NOT_STRING = ValueType(frozenset(["string"])), ValueType(_ALL - {"string"})


class ParameterTypes(NamedTuple):
    listed: Mapping[str, ValueType] = {}
    others: ValueType = ValueType()

    @classmethod
    def of(cls, schema: Any) -> "ParameterTypes":
        """`schema` is as the user gave it, and need not be valid."""
        return _Reader(schema).parameters()

    def get(self, name: str) -> ValueType:
        return self.listed.get(name, self.others)


def kind_of(value: Any) -> str:
    return _TYPES.get(type(value)) or json.dumps(value)


def own_kinds(node: Mapping[str, Any]) -> frozenset[str]:
    """The kinds that a node's `type`, `enum` and `const` allow."""
    names = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    kinds = frozenset(k for n in map(str.lower, map(str, names)) for k in _KINDS.get(n, [n]))
    if node.get("type") is None or not kinds <= _ALL:
        kinds = _ALL
    if (values := allowed_values(node)) is not None:
        kinds &= {*map(kind_of, values)}
    return kinds


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._types: dict[int, ValueType] = {}  # by a node's identity

    @cached_property
    def _references(self) -> References:
        return References(self._root)

    def parameters(self) -> ParameterTypes:
        """Each parameter's types in any of the objects that the root is made of."""
        listed: dict[str, list[ValueType]] = {}
        others, pending, seen = [], [self._root], set()
        while pending:
            if not isinstance(node := pending.pop(), dict) or id(node) in seen:
                continue
            seen.add(id(node))
            pending += [*self._parts(node), *_list(node, "anyOf"), *_list(node, "oneOf")]
            for name, schema in properties_of(node).items():
                listed.setdefault(name, []).append(self._type(schema))
            if isinstance(extra := node.get("additionalProperties"), dict):
                others.append(self._type(extra))
            if isinstance(by_pattern := node.get("patternProperties"), dict):
                others += map(self._type, by_pattern.values())
        types = {name: _union(each) for name, each in listed.items()}
        return ParameterTypes(types, _union(others) if others else ValueType())

    def _type(self, node: Any, depth: int = 0) -> ValueType:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return ValueType(frozenset()) if node is False else ValueType()
        if id(node) in self._types:
            return self._types[id(node)]
        self._types[id(node)] = ValueType()  # for a node that refers to itself
        parts = [self._type(part, depth + 1) for part in self._parts(node)]
        for union in filter(None, (_list(node, "anyOf"), _list(node, "oneOf"))):
            parts.append(_union(self._type(branch, depth + 1) for branch in union))
        kinds = own_kinds(node).intersection(*(part.kinds for part in parts))
        if node.get("nullable") is True:
            kinds |= {"null"}
        strings = filter(_looks_typed, allowed_values(node) or ())
        self._types[id(node)] = ValueType(kinds, _some(strings, *(part.strings for part in parts)))
        return self._types[id(node)]

    def _parts(self, node: dict[str, Any]) -> list[Any]:
        target = [self._references.target(node)] if "$ref" in node else []
        return [*target, *_list(node, "allOf")]


def _looks_typed(value: Any) -> bool:
    return isinstance(value, str) and not ValueType().is_string(value)


def _list(node: dict[str, Any], keyword: str) -> list[Any]:
    return node[keyword] if isinstance(node.get(keyword), list) else []


def _union(types: Iterable[ValueType]) -> ValueType:
    kinds, strings = zip(*types, strict=True)
    return ValueType(frozenset().union(*kinds), _some(*strings))


def _some(*strings: Iterable[str]) -> frozenset[str]:
    return frozenset(islice(chain(*strings), _MAX_STRINGS))


def _parse(text: str) -> tuple[str, str]:
    """The kind of a literal of JSON or Python, and its JSON."""
    try:
        return kind_of(json.loads(text, parse_constant=int)), text  # `int` refuses NaN
    except ValueError:
        if not text.startswith(("[", "{", "(", "True", "False", "None")):
            raise
        value = ast.literal_eval(text)
    written = json.dumps(value, ensure_ascii=False, allow_nan=False)
    # An escape may have spelled half of a surrogate pair.
    return kind_of(value), written.encode(errors="replace").decode()
