"""Puts a conversation's tools, calls and results in the form that a template shows."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from replica.text.formats.generic import (
    as_text,
    parse_arguments,
    with_system_text,
    with_tool_prompt,
)
from replica.text.formats.syntax import Literals, ToolCallFormat
from replica.text.messages import Message, Tool

_json = partial(json.dumps, ensure_ascii=False)
_EXAMPLE = "function_name", {"parameter": "value"}
_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a template reads, as its probes have shown."""

    tool_format: ToolCallFormat
    # Where it takes the tools: its own variable, or a field of the system message. None: nowhere.
    tools_in: Literal["variable", "tools", "functions"] | None
    # How it takes a call's arguments. None: it ignores `tool_calls`.
    arguments_as: Literal["object", "string"] | None
    result_role: str = "tool"
    takes_bare_tools: bool = True  # with no description or parameters
    takes_late_results: bool = True  # that follow no call
    text_follows_results: bool = False  # it moves a turn's text there, and then ends the turn


class History:
    def __init__(self, layout: Layout, protect: Callable[[str], str]) -> None:
        """`protect` is for the format's own text, whose tags must not be escaped."""
        self._layout, self._format, self._protect = layout, layout.tool_format, protect

    def adapt(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        """Results must already be in the order of their calls."""
        layout, turns, after_call = self._layout, [], False
        last_user = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=-1)
        for index, message in enumerate(messages):
            if message["role"] != "tool":
                after_call = bool(message.get("tool_calls"))
            elif not (after_call or layout.takes_late_results):
                message = {"role": "user", "content": as_text(message)}
            turns.append(self._convert(message, in_tool_loop=index > last_user))
        if not self._format.parallel:
            turns = list(_split_parallel_calls(turns))
        if layout.tools_in == "variable" or not tools:
            return turns, tools if layout.takes_bare_tools else [*map(_filled, tools)]
        if layout.tools_in is None:
            return with_tool_prompt(turns, tools, self._write_calls([_EXAMPLE])), []
        # Such a template lists the tools, and says nothing of how to call them.
        usage = f"To call a function, answer in this form: {self._write_calls([_EXAMPLE])}"
        turns = with_system_text(turns, usage)
        listed = [tool["function"] for tool in tools] if layout.tools_in == "tools" else tools
        return [turns[0] | {layout.tools_in: _json(listed)}, *turns[1:]], []

    def _convert(self, message: Message, in_tool_loop: bool) -> Message:
        layout = self._layout
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        if message["role"] == "tool":
            turn["role"] = layout.result_role
        if "tool_call_id" in message:
            turn["tool_call_id"] = self._id(message["tool_call_id"])
        if not (calls := [*map(self._call, message.get("tool_calls") or ())]):
            return turn
        if layout.arguments_as is None:
            pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            return turn | {"content": turn["content"] + self._write_calls(pairs)}
        # These templates have no place for text before a call, but for the reasoning.
        if self._format.channels or (layout.text_follows_results and in_tool_loop):
            texts = turn.get("reasoning_content"), turn["content"]
            turn |= {"reasoning_content": "\n\n".join(filter(None, texts)), "content": ""}
        return turn | {"tool_calls": calls}

    def _call(self, call: Message) -> Message:
        arguments = parse_arguments(given := call["function"]["arguments"])
        if self._layout.arguments_as == "string":
            arguments = given if given and isinstance(given, str) else _json(arguments)
        elif self._format.syntax and not isinstance(arguments, dict):  # they can only be listed
            arguments = {} if arguments is None else {"arguments": arguments}
        function = {"name": call["function"]["name"], "arguments": arguments}
        return {"id": self._id(call.get("id")), "type": "function", "function": function}

    def _id(self, call_id: str | None) -> str:
        call_id = call_id or ""
        if not self._format.short_ids or (len(call_id) == 9 and call_id.isalnum()):
            return call_id
        return hashlib.blake2b(call_id.encode(errors="replace")).hexdigest()[:9]

    def _write_calls(self, calls: list[tuple[str, Any]]) -> str:
        """Calls as the model writes them, if their values are JSON."""
        form, own = self._format, self._protect

        def write(name: str, arguments: Any) -> str:
            if isinstance(syntax := form.syntax, Literals):
                pairs = (key + syntax.assign + _json(value) for key, value in arguments.items())
                text = syntax.start + syntax.comma.join(pairs) + syntax.end
            else:
                text = _json(arguments)
            name = own(form.name_prefix) + _json(name)[1:-1] + own(form.arguments_prefix)
            return name + text + own(form.call_end)

        written = own(form.separator or "").join(write(*call) for call in calls)
        return own(form.bot_token + form.list_start) + written + own(form.list_end)


def plain_schemas(value: Any) -> Any:
    """Tools for a template that has failed on them, as those that write schemas by hand may.

    They take every property for an object, and the default of a choice for a string.
    """
    if isinstance(value, list):
        return [*map(plain_schemas, value)]
    if not isinstance(value, dict):
        return value
    node = {key: plain_schemas(child) for key, child in value.items() if key != "properties"}
    if isinstance(listed := value.get("properties"), dict):
        node["properties"] = {
            name: plain_schemas(each) if isinstance(each, dict) else {}
            for name, each in listed.items()
        }
    if not isinstance(node.get("default", ""), str):
        node["default"] = _json(node["default"])
    return node


def _filled(tool: Tool) -> Tool:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function |= {key: value for key, value in _EMPTY_FUNCTION.items() if not function.get(key)}
    if isinstance(schema := function["parameters"], dict) and not schema.get("properties"):
        function["parameters"] = schema | {"properties": {}}
    return tool | {"function": function}


def _split_parallel_calls(messages: list[Message]) -> Iterator[Message]:
    """Split parallel calls into one assistant turn each, followed by that call's result."""
    waiting: deque[Message] = deque()  # the turns of the calls after the first
    for message in messages:
        calls = message.get("tool_calls", ())
        if calls or message["role"] not in ("tool", "assistant"):
            yield from waiting
            waiting.clear()
        yield message | {"tool_calls": calls[:1]} if calls else message
        waiting += ({"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:])
        if waiting and message["role"] == "tool":
            yield waiting.popleft()
    yield from waiting
