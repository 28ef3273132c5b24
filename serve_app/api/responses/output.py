"""A reply's output items, and the events that build them in a stream."""

import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from replica.text.output_parser import Kind
from serve_app.api.bodies import read_json
from serve_app.api.responses.custom_input import InputReader
from serve_app.api.responses.reasoning import pack
from serve_app.api.responses.toolset import Toolset


class _Names(NamedTuple):
    id_prefix: str
    events: str | None  # begins the names of its text's events, and is the type of its part
    field: str  # that holds its text


_NAMES = {
    "message": _Names("msg", "output_text", "content"),
    "reasoning": _Names("rs", "reasoning_text", "content"),
    "function_call": _Names("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": _Names("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": _Names("tsc", None, "arguments"),
}
_TEXT_ITEMS = {"content": "message", "reasoning": "reasoning"}
_CALL_ITEMS = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}


class Output:
    def __init__(
        self,
        tools: Toolset,
        call_ids: Iterator[str],
        packs_reasoning: bool,
        emit: Callable[..., None],
    ) -> None:
        """`emit` takes an event's name, after `response.`, and its fields."""
        self.items: list[dict[str, Any]] = []  # all but the last are complete
        self._tools, self._call_ids, self._packs_reasoning = tools, call_ids, packs_reasoning
        self._emit = emit
        self._text: list[str] = []  # of the last item
        self._input: InputReader | None = None  # if that is a custom tool's call

    def add(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self._open_call(text)
            return
        if kind in _TEXT_ITEMS and (not self.items or self._type != _TEXT_ITEMS[kind]):
            more: dict[str, Any] = {"role": "assistant"} if kind == "content" else {"summary": []}
            self._open(_TEXT_ITEMS[kind], {"content": [], **more})
            self._emit("content_part.added", **self._position(), part=self._part())
        self._add_text(self._input.add(text) if self._input else text)

    def send_empty_delta(self) -> bool:
        """False if no item that has deltas is open."""
        if not self.items or not _NAMES[self._type].events:
            return False
        self._emit_for_text("delta", delta="")
        return True

    def close(self, status: str) -> None:
        """Complete the last item."""
        if not self.items or self.items[-1]["status"] != "in_progress":
            return
        if self._input:
            self._add_text(self._input.finish())
        item, text, field = self.items[-1], "".join(self._text), _NAMES[self._type].field
        if field == "content":
            item["content"] = [self._part()]
            self._emit_for_text("done", text=text)
            self._emit("content_part.done", **self._position(), part=self._part())
        elif self._type == "tool_search_call":
            item["arguments"] = _object_or_text(text)
        else:
            item[field] = text
            name = {"name": item["name"]} if self._type == "function_call" else {}
            self._emit_for_text("done", **name, **{field: text})
        if self._type == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack(text)
        item["status"] = status
        self._emit("output_item.done", output_index=len(self.items) - 1, item=item)

    @property
    def _type(self) -> str:
        return str(self.items[-1]["type"])

    def _open_call(self, name: str) -> None:
        tool_type, address = self._tools.find(name)
        kind = _CALL_ITEMS[tool_type]
        fields: dict[str, Any] = {"name": address.name, _NAMES[kind].field: ""}
        if tool_type == "tool_search":
            fields = {"execution": "client", "arguments": {}}
        elif address.namespace:
            fields["namespace"] = address.namespace
        self._open(kind, {"call_id": next(self._call_ids), **fields})

    def _open(self, kind: str, fields: dict[str, Any]) -> None:
        self.close("completed")
        item_id = f"{_NAMES[kind].id_prefix}_{uuid.uuid4().hex}"
        self.items.append({"id": item_id, "type": kind, "status": "in_progress", **fields})
        self._text, self._input = [], InputReader() if kind == "custom_tool_call" else None
        self._emit("output_item.added", output_index=len(self.items) - 1, item=self.items[-1])

    def _add_text(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._emit_for_text("delta", delta=text)

    def _part(self) -> dict[str, Any]:
        more: dict[str, Any] = {"annotations": [], "logprobs": []}
        part = {"type": _NAMES[self._type].events, "text": "".join(self._text)}
        return part | more if self._type == "message" else part

    def _position(self) -> dict[str, Any]:
        inner = {"content_index": 0} if _NAMES[self._type].field == "content" else {}
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1, **inner}

    def _emit_for_text(self, stage: str, **fields: Any) -> None:
        more: dict[str, Any] = {"logprobs": []} if self._type == "message" else {}
        if events := _NAMES[self._type].events:
            self._emit(f"{events}.{stage}", **self._position(), **fields, **more)


def _object_or_text(arguments: str) -> Any:
    try:
        return read_json(arguments.encode())
    except ValueError:
        return arguments
