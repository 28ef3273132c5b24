"""Fits a conversation to the roles that a chat template takes, and to the order that it wants.

Templates refuse, drop or hoist system messages, and some insist that roles alternate. A message
that its template would not show in its place is joined to a neighbour. So no text is lost, and a
conversation that only grows gives a prompt that only grows.
"""

import re
from collections.abc import Callable
from typing import TypeAlias

from replica.text.formats.probes import PROBE_TOOLS
from replica.text.messages import Message, Tool

_Render: TypeAlias = Callable[[list[Message], list[Tool]], str]  # gives "" if the template refuses
_Rewrite: TypeAlias = Callable[[list[Message]], list[Message]]

_ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
_CALL = {"id": "a1b2c3d4e", "function": {"name": "probe", "arguments": "{}"}}


class Roles:
    def __init__(self, render: _Render, tools_first: bool) -> None:
        """`render` is a probe, with a generation prompt."""
        self._has_system = _keeps(render, "su")
        start = "s" * self._has_system
        # A role, after another, that the template does not show where it is.
        probes = {
            ("system", "system"): "ssu",
            ("user", "system"): start + "usau",
            ("assistant", "system"): start + "uasuasau",
            ("tool", "system"): start + "uctsau",
            ("user", "user"): "uu",
            ("tool", "user"): "uctu",
        }
        self._refused = {pair for pair, roles in probes.items() if not _keeps(render, roles)}
        ending = render(_conversation(start + "u"), [])[-8:]
        if not render(_conversation(start + "us"), []).endswith(ending):  # no generation prompt
            self._refused |= {("user", "system"), ("tool", "system")}
        self._move_system = self._find_way_past_tools(render) if tools_first else list

    def arrange(self, messages: list[Message], has_tools: bool) -> list[Message]:
        """Join each message that may not follow the one before it to that one."""
        if has_tools and messages and messages[0]["role"] == "system":
            messages = self._move_system(messages)
        groups: list[list[Message]] = []
        for message in messages:
            previous = groups[-1][0]["role"] if groups else None
            if (previous, message["role"]) not in self._refused:
                groups.append([message])
            elif previous == "assistant":
                groups.append([message | {"role": "user"}])
            else:
                # A user's turn of its own would end a tool loop, and templates then drop reasoning.
                groups[-1].append(message)
        return [*map(_joined, groups)]

    def without_leading_system(self, messages: list[Message]) -> list[Message]:
        """For a template with no system role, move that text into the first user's message."""
        if self._has_system or not messages or messages[0]["role"] != "system":
            return messages
        return _as_user_text(messages)

    def _find_way_past_tools(self, render: _Render) -> _Rewrite:
        """The least change that makes the template show the leading system text after the tools."""
        ways: list[_Rewrite] = [list, _as_user_text]
        if ("system", "system") not in self._refused:
            ways.insert(1, _as_second_system_message)
        for way in ways:
            text = render(way(_conversation("su")), PROBE_TOOLS)
            if -1 < text.find(PROBE_TOOLS[0]["function"]["description"]) < text.find("Probe0."):
                return way
        return list


def _as_second_system_message(messages: list[Message]) -> list[Message]:
    return [{"role": "system", "content": ""}, *messages]


def _as_user_text(messages: list[Message]) -> list[Message]:
    """Put the leading system messages' text before that of the user's first message."""
    count = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if count < len(messages) and messages[count]["role"] == "user":
        count += 1
    return [_joined(messages[:count]) | {"role": "user"}, *messages[count:]]


def _joined(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    return group[0] | {"content": "\n\n".join(m["content"] for m in group if m["content"])}


def _conversation(roles: str) -> list[Message]:
    extra: dict[str, Message] = {"c": {"tool_calls": [_CALL]}, "t": {"tool_call_id": _CALL["id"]}}
    return [
        {"role": _ROLES[role], "content": "" if role == "c" else f"Probe{number}."}
        | extra.get(role, {})
        for number, role in enumerate(roles)
    ]


def _keeps(render: _Render, roles: str) -> bool:
    """Whether the template shows all of these messages, in their order."""
    messages = _conversation(roles)
    shown = re.findall(r"Probe\d\.", render(messages, []))
    return shown == [message["content"] for message in messages if message["content"]]
