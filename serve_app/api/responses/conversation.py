"""A Chat's messages, from a request's items."""

import json
from collections import defaultdict
from typing import Any

from replica.errors import RequestError
from replica.text.messages import Message
from serve_app.api.responses.items import HOSTED_ITEMS, Item
from serve_app.api.responses.reasoning import unpack
from serve_app.api.responses.toolset import SEARCH, Address, Toolset

_COMPACTED = "[The conversation so far was compacted by another server, and cannot be read.]"


class Conversation:
    """Reasoning, text and calls that follow each other, in any order, are one message."""

    def __init__(self, instructions: str | None, items: list[Item], tools: Toolset) -> None:
        self.messages: list[Message] = []
        self.updates: dict[str, Any] = {}  # the chat's fields that items have set
        self._tools, self._begun, self._previous_type = tools, False, ""
        self._texts = defaultdict[tuple[int, str], list[str]](list)  # by message and field
        if instructions:
            self._say("system", instructions)
        for index, item in enumerate(items):
            if name := item.missing_field():
                raise RequestError(f"input[{index}].{name} is required.", f"input[{index}].{name}")
            if item.type not in HOSTED_ITEMS:
                self._add(item, f"input[{index}]")
                self._previous_type = item.type
        for (index, key), parts in self._texts.items():
            self.messages[index][key] = "".join(parts)

    def _add(self, item: Item, path: str) -> None:
        match item.type:
            case "message" if item.role == "assistant":
                self._add_text("content", item.content, item)
            case "message":
                self._say(item.role, item.content)
            case "agent_message":
                self._say("user", f"Message from {item.author or 'an agent'}:\n{item.content}")
            case "reasoning":
                text = item.content or unpack(item.encrypted_content) or _summary(item.summary)
                self._add_text("reasoning_content", text, item)
            case "function_call":
                self._add_call(item, _address(item), item.arguments)
            case "custom_tool_call":
                self._add_call(item, _address(item), {"input": item.input})
            case "tool_search_call":
                self._add_call(item, SEARCH, item.arguments)
            case "local_shell_call":
                self._add_call(item, Address("local_shell"), item.action)
            case "function_call_output" if item.call_id is None:  # the model did not ask for it
                self._say("user", f"Output of {item.name}:\n{item.output}")
            case "function_call_output" | "custom_tool_call_output" | "local_shell_call_output":
                self._say("tool", item.output, item.call_id)
            case "tool_search_output":
                found = self._tools.load(item.tools or [], f"{path}.tools")
                self._say("tool", found, item.call_id)
            # Only a list at the prompt's start tells the model how to write a call.
            case "additional_tools" if not (self._begun and self._tools.listed):
                self._tools.declare(item.tools or [], f"{path}.tools")
            case "additional_tools":
                self._say("system", self._tools.load(item.tools or [], f"{path}.tools"))
            case "configuration_update":
                if item.reasoning and item.reasoning.effort:
                    self.updates["reasoning_effort"] = item.reasoning.effort
                if item.text and item.text.format:
                    self.updates["response_format"] = item.text.format
            case "compaction" | "compaction_summary" | "context_compaction":
                self._say("user", _COMPACTED)

    def _say(self, role: str | None, content: str | None, call_id: str | None = None) -> None:
        role = "system" if role == "developer" else role
        self.messages.append({"role": role, "content": content or ""})
        if call_id is not None:
            self.messages[-1]["tool_call_id"] = call_id
        self._begun |= role != "system"

    def _turn(self) -> Message:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._say("assistant", None)
        return self.messages[-1]

    def _add_text(self, key: str, text: str | None, item: Item) -> None:
        self._turn()
        if text:
            parts = self._texts[len(self.messages) - 1, key]
            # One reply never has two items of a type in a row, and its pieces join exactly.
            gap = "\n" if parts and item.type == self._previous_type else ""
            parts.append(gap + text)

    def _add_call(self, item: Item, address: Address, arguments: Any) -> None:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": self._tools.name_of(address), "arguments": arguments or "{}"}
        call = {"id": item.call_id or "", "function": function}
        self._turn().setdefault("tool_calls", []).append(call)


def _address(call: Item) -> Address:
    namespace = call.namespace if isinstance(call.namespace, str) else None
    return Address(call.name or "", namespace or None)


def _summary(parts: Any) -> str:
    listed = parts if isinstance(parts, list) else []
    texts = (part.get("text") for part in listed if isinstance(part, dict))
    return "\n\n".join(text for text in texts if isinstance(text, str))
