"""A request's tools as the model sees them: functions, each with a name of its own."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from replica.errors import RequestError, check_count
from replica.text.messages import MAX_TOOL_NAME_LENGTH, TextGrammar, Tool, check_tool_name
from serve_app.api.chat.request import Function
from serve_app.api.responses.tools import NamespaceMember, ResponsesTool
from serve_app.http import limits

_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}


class Address(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None


SEARCH = Address("tool_search", "")  # no other tool has an empty namespace


class _Entry(NamedTuple):
    address: Address
    tool: ResponsesTool | NamespaceMember
    group: ResponsesTool | None = None  # its namespace


class Toolset:
    """A name never changes once given, so tools that come later leave the prompt's start alone."""

    def __init__(self, tools: list[ResponsesTool]) -> None:
        self.listed: dict[str, Tool] = {}  # at the prompt's start
        self.loaded: dict[str, Tool] = {}  # may be called too
        self._entries: dict[str, _Entry] = {}
        self.names: dict[Address, str] = {}
        self.has_hosted = any(tool.is_hosted for tool in tools)
        self.declare(tools, "tools")

    @property
    def grammars(self) -> dict[str, TextGrammar]:
        return {name: g for name, entry in self._entries.items() if (g := entry.tool.grammar)}

    def declare(self, tools: list[ResponsesTool], path: str) -> None:
        """List tools at the prompt's start. Deferred ones wait for a search, if there is one."""
        entries, deferred = self._register(tools, path), []
        if SEARCH in self.names:
            deferred = [entry for entry in entries if entry.tool.defer_loading is True]
            entries = [entry for entry in entries if entry.tool.defer_loading is not True]
        self.listed |= self._functions(entries)
        self.loaded |= self._functions(deferred)
        self.loaded = {name: tool for name, tool in self.loaded.items() if name not in self.listed}
        if deferred and (search := self.listed.get(self.names[SEARCH])):
            names = ", ".join(self.names[entry.address] for entry in deferred)
            about = search["function"].get("description"), f"It can find these tools: {names}"
            search["function"]["description"] = _paragraphs(*about)

    def load(self, tools: list[ResponsesTool], path: str) -> str:
        """Add tools in mid-conversation, and return the text that describes them to the model."""
        functions = self._functions(self._register(tools, path))
        self.loaded |= {name: tool for name, tool in functions.items() if name not in self.listed}
        lines = [json.dumps(tool, ensure_ascii=False) for tool in functions.values()]
        return "\n".join(["You can now call these tools:", *lines]) if lines else "No tools found."

    def name_of(self, address: Address) -> str:
        """For the model. A conversation may have calls of tools that are no longer offered."""
        return self.names.get(address) or _flat_name(address)

    def find(self, name: str) -> tuple[str, Address]:
        """The type and address of what the model has called. It may have made the name up."""
        entry = self._entries.get(name)
        return (entry.tool.type, entry.address) if entry else ("function", Address(name))

    def _register(self, tools: list[ResponsesTool], path: str) -> list[_Entry]:
        entries: dict[Address, _Entry] = {}
        for entry, param in _flattened(tools, path):
            if entries.setdefault(entry.address, entry) is not entry:
                raise RequestError(f"Two tools are named {_flat_name(entry.address)}.", param)
        # Tools outside of namespaces choose first, so that they keep their own names.
        for address in sorted(entries, key=lambda address: address.namespace is not None):
            if address not in self.names:
                name = _flat_name(address)
                while name in self._entries:
                    name = _with_digest(name, address)
                self.names[address] = name
            self._entries[self.names[address]] = entries[address]
        check_count("tools", len(self._entries), limits.TOOLS, "entries")
        return list(entries.values())

    def _functions(self, entries: Iterable[_Entry]) -> dict[str, Tool]:
        functions, previous = {}, None
        for address, tool, group in entries:
            name, about = self.names[address], None
            if group is not previous and group and group.description:  # once, as it may be long
                about = f"About all the tools of {group.name}: {group.description}"
            functions[name], previous = _function(name, tool, about), group
        return functions


def _flattened(tools: list[ResponsesTool], path: str) -> Iterator[tuple[_Entry, str]]:
    """Each tool that the client runs, with the field that names it."""
    for index, tool in enumerate(tools):
        param = f"{path}[{index}].name"
        if tool.is_hosted:
            continue
        if tool.type == "tool_search":
            yield _Entry(SEARCH, tool), f"{path}[{index}].type"
        elif tool.type != "namespace":
            yield _Entry(Address(check_tool_name(tool.name, param)), tool), param
        else:
            namespace = check_tool_name(tool.name, param)
            for number, member in enumerate(tool.tools):
                param = f"{path}[{index}].tools[{number}].name"
                yield (
                    _Entry(Address(check_tool_name(member.name, param), namespace), member, tool),
                    param,
                )


def _flat_name(address: Address) -> str:
    if not address.namespace:
        return address.name
    name = f"{address.namespace.removesuffix('__')}__{address.name}"
    return name if len(name) <= MAX_TOOL_NAME_LENGTH else _with_digest(name, address)


def _with_digest(name: str, address: Address) -> str:
    digest = hashlib.blake2b(repr((name, address)).encode(), digest_size=3).hexdigest()
    return f"{name[: MAX_TOOL_NAME_LENGTH - len(digest) - 1]}_{digest}"


def _function(name: str, tool: ResponsesTool | NamespaceMember, about: str | None) -> Tool:
    parameters, strict, rule = tool.parameters, tool.strict, None
    if tool.type == "custom":
        parameters, strict = _INPUT, True
        rule = "Pass the tool's raw text as the parameter `input`."
        if grammar := tool.grammar:
            rule += f" It must match this {_SYNTAXES[grammar.syntax]}:\n{grammar.definition}"
    elif tool.type == "tool_search":
        parameters = parameters or _QUERY
    description = _paragraphs(tool.description, rule, about) or tool.description
    return Function.model_construct(
        name=name, description=description, parameters=parameters, strict=strict
    ).for_template()


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
