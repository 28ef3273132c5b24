"""Resolves a schema's `$ref`s, within its own document."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_ROOT = "https://schema/"  # urljoin needs a scheme that it knows
_MAX_URI_LENGTH = 512  # every reference below an `$id` pays for its length


class References:
    def __init__(self, root: Any) -> None:
        self._named: dict[str, Any] = {_ROOT: root}  # by `$id` or `$anchor`
        self._bases: dict[int, str] = {}  # by the identity of a node that has a `$ref`
        self._index(root, _ROOT)

    def target(self, node: dict[str, Any]) -> Any:
        """What a node's `$ref` points to, or None."""
        if not isinstance(reference := node["$ref"], str):
            return None
        # Generators that paste one schema into another often leave its pointers as they were.
        for base in self._bases.get(id(node), _ROOT), _ROOT:
            uri = _join(base, reference)
            found = self._named.get(uri.removesuffix("#"))
            document, _, pointer = uri.partition("#")
            if found is None and pointer.startswith("/"):
                found = _follow(self._named.get(document), pointer)
            if isinstance(found, dict | bool):
                return found
        return None

    def resolve(self, node: Any) -> Any:
        """A node's final target, or itself. The keywords beside a `$ref` are lost."""
        seen = set()
        while isinstance(node, dict) and "$ref" in node and id(node) not in seen:
            seen.add(id(node))
            node = self.target(node)
        return node

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            name = node.get("$id", node.get("id"))
            if isinstance(name, str) and len(base) + len(name) <= _MAX_URI_LENGTH:
                uri = _join(base, name).removesuffix("#")
                self._named.setdefault(uri, node)
                base = urldefrag(uri).url
            if isinstance(anchor := node.get("$anchor"), str):
                self._named.setdefault(f"{base}#{anchor}", node)
            if "$ref" in node:
                self._bases[id(node)] = base
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            self._index(child, base)


def _join(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return base


def _follow(node: Any, pointer: str) -> Any:
    for part in unquote(pointer).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(node, list) and key.isdecimal() and len(key) < 10 and int(key) < len(node):
            node = node[int(key)]
        else:
            node = node.get(key) if isinstance(node, dict) else None
    return node
