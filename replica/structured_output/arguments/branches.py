"""Takes a normalized schema apart into branches, which have no unions or references at the top."""

import json
import re
from itertools import product
from typing import Any, NamedTuple

from replica.structured_output.normalize import SchemaError
from replica.structured_output.one_of import allowed_values, properties_of, required_of
from replica.structured_output.rewrites import Schema
from replica.text.formats.value_types import ValueType, kind_of, own_kinds

_COMPOSITION = {"$ref", "allOf", "anyOf", "$defs"}
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\w+)"')


class Members(NamedTuple):
    """What an object may hold."""

    listed: dict[str, Schema]
    required: set[str]
    others: Schema  # for members that are not listed
    other_names: list[str]  # patterns that they must match
    fewest_others: int
    most_others: int | None


class Branch(NamedTuple):
    nodes: tuple[Schema, ...] = ()  # a value must match all of them

    @property
    def values(self) -> list[Any] | None:
        """Those that every `enum` and `const` allows, if there are any such keywords."""
        lists = [v for node in self.nodes if (v := allowed_values(node)) is not None]
        spelled = [{json.dumps(value) for value in values} for values in lists[1:]]
        return [v for v in lists[0] if all(json.dumps(v) in s for s in spelled)] if lists else None

    @property
    def kinds(self) -> frozenset[str]:
        kinds = ValueType().kinds.intersection(*map(own_kinds, self.nodes))
        return kinds if (values := self.values) is None else kinds & {*map(kind_of, values)}

    @property
    def has_only_types(self) -> bool:
        return all(node.keys() <= {"type"} for node in self.nodes)

    def each(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def members(self) -> Members:
        required = dict.fromkeys(name for node in self.nodes for name in required_of(node))
        names = (
            dict.fromkeys(name for node in self.nodes for name in properties_of(node)) | required
        )
        fewest = int(max(self.each("minProperties"), default=0))
        optional = [name for name in names if name not in required]
        required |= dict.fromkeys(optional[: max(fewest - len(required), 0)])
        most = min(map(int, self.each("maxProperties")), default=None)
        if most is not None and most < len(names):
            names = required
        # Two unlisted members may have the same name, and then count as one.
        if fewest > len(required) + 1 or (most is not None and most < max(fewest, len(names))):
            raise SchemaError("this number of properties cannot be enforced in this tool format")
        listed = {n: all_of([s for node in self.nodes for s in _schemas(node, n)]) for n in names}
        patterns = [pattern for each in self.each("patternProperties") for pattern in each]
        others = [*self.each("additionalProperties"), not patterns]
        if len(patterns) == 1:
            others = [
                node.get("patternProperties", {}).get(
                    patterns[0], node.get("additionalProperties", True)
                )
                for node in self.nodes
            ]
        counts = max(fewest - len(required), 0), None if most is None else most - len(names)
        return Members(listed, set(required), all_of(others), patterns, *counts)


def _schemas(node: Schema, name: str) -> list[Any]:
    """Those of an object's schemas that apply to the member `name`."""
    found = [properties_of(node)[name]] if name in properties_of(node) else []
    try:
        found += (s for p, s in node.get("patternProperties", {}).items() if re.search(p, name))
    except re.error:
        raise SchemaError("this patternProperties cannot be enforced in this tool format") from None
    return found or [node.get("additionalProperties", True)]


class Branches:
    def __init__(self, root: Schema) -> None:
        self._definitions: Schema = root.get("$defs", {})

    def of(self, node: Any, within: tuple[str, ...] = ()) -> list[Branch]:
        """A value matches `node` if it matches one of these. `within`: the references so far."""
        if isinstance(node, bool):
            return [Branch()] if node else []
        if "oneOf" in node:
            raise SchemaError("the branches of a oneOf may overlap. Use anyOf")
        own = {keyword: value for keyword, value in node.items() if keyword not in _COMPOSITION}
        factors = [[Branch((own,) if own else ())]]
        factors += (self.of(part, within) for part in node.get("allOf", ()))
        if "anyOf" in node:
            factors.append([branch for each in node["anyOf"] for branch in self.of(each, within)])
        if name := node.get("$ref", "").rpartition("/")[2]:
            factors.append(
                [] if name in within else self.of(self._definitions[name], (*within, name))
            )
        joined = (Branch(tuple(n for b in each for n in b.nodes)) for each in product(*factors))
        return [branch for branch in joined if branch.kinds]

    def standalone(self, schema: Schema) -> Schema:
        """A part of the root, with the definitions that it needs."""
        needed: Schema = {}
        pending = [schema]
        while pending:
            for name in _REFERENCE.findall(json.dumps(pending.pop())):
                if name not in needed and name in self._definitions:
                    needed[name] = self._definitions[name]
                    pending.append(needed[name])
        return schema | {"$defs": needed} if needed else schema


def all_of(nodes: list[Any]) -> Schema:
    nodes = [node for node in nodes if node is not True]
    if len(nodes) == 1 and isinstance(nodes[0], dict):
        return nodes[0]
    return {"allOf": nodes} if nodes else {}


def exactly(value: Any) -> Schema:
    """A schema for one value, with no `const` for an array or an object."""
    if isinstance(value, dict):
        properties = {key: exactly(item) for key, item in value.items()}
        closed = {"required": [*value], "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, list):
        items = [*map(exactly, value)]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "items": False}
    return {"const": value}
