"""An item of a request's `input`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from serve_app.api.bodies import text_parts
from serve_app.api.responses.tools import ResponsesTool, count_tools
from serve_app.http import limits

_PARTS = "input_text", "output_text", "text", "reasoning_text"
# What hosted tools did. The messages that follow say what came of it.
HOSTED_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_list_tools",
    "mcp_call",
    "mcp_approval_request",
    "mcp_approval_response",
)
# The fields that are read of each type. One that ends in "?" may be left out.
_FIELDS = {
    "message": "role content",
    "agent_message": "author? content",
    "reasoning": "content? encrypted_content? summary?",
    "function_call": "call_id name arguments namespace?",
    "function_call_output": "call_id? output name?",
    "custom_tool_call": "call_id name input namespace?",
    "custom_tool_call_output": "call_id output",
    "tool_search_call": "call_id? arguments",
    "tool_search_output": "call_id? tools",
    "local_shell_call": "call_id? action",
    "local_shell_call_output": "call_id? output",
    "additional_tools": "tools",
    "configuration_update": "reasoning? text? tools?",
    **dict.fromkeys(("compaction", "compaction_summary", "context_compaction", *HOSTED_ITEMS), ""),
}
_READ = {kind: ("type", *names.replace("?", "").split()) for kind, names in _FIELDS.items()}
_REQUIRED = {kind: [n for n in names.split() if "?" not in n] for kind, names in _FIELDS.items()}
_REFUSED = {
    "item_reference": "nothing is stored on this server, so send the item itself, not a reference",
    "compaction_trigger": "this server does not compact, so ask the model for a summary",
}


class TextOptions(BaseModel, strict=True):
    format: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(BaseModel, strict=True):
    effort: str | None = Field(default=None, max_length=32)


class Item(BaseModel, strict=True):
    type: Literal[tuple(_FIELDS)] = "message"  # type: ignore[valid-type]
    role: Literal["system", "developer", "user", "assistant"] | None = None
    author: str | None = None
    content: Annotated[str, text_parts(*_PARTS)] | None = None
    encrypted_content: Any = None
    summary: Any = None
    call_id: str | None = None
    name: str | None = None
    namespace: Any = None
    arguments: Any = None
    input: str | None = None
    action: dict[str, Any] | None = None
    output: Annotated[str, text_parts(*_PARTS, placeholders=True)] | None = None
    tools: Annotated[list[ResponsesTool], Field(fail_fast=True)] | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _own_fields(cls, given: Any) -> Any:
        """A field of another type of item is ignored, like any unknown one."""
        if not isinstance(given, dict):
            return given
        only_id = "id" in given and [n for n, value in given.items() if value is not None] == ["id"]
        kind = "item_reference" if only_id else given.get("type")
        if not isinstance(kind, str | None):
            return given
        if kind in _REFUSED:
            raise ValueError(_REFUSED[kind])
        if kind == "configuration_update" and given.get("tools"):
            raise ValueError("an update of tools is not supported, so use additional_tools")
        names = _READ.get(kind or "message", ("type",))
        fields = {name: given[name] for name in names if given.get(name) is not None}
        if kind == "agent_message" and isinstance(fields.get("content"), list):
            fields["content"] = [*map(_readable, fields["content"])]
        return fields

    def missing_field(self) -> str | None:
        if self.type == "function_call_output" and not self.name and self.call_id is None:
            return "call_id"
        for name in _REQUIRED[self.type]:
            if getattr(self, name) is None:
                return name
        return None


def _readable(part: Any) -> Any:
    """Codex calls what one agent wrote to another encrypted, but it is what our model wrote."""
    if isinstance(part, dict) and part.get("type") == "encrypted_content":
        return {"type": "input_text", "text": part.get("encrypted_content")}
    return part


def _as_items(given: Any) -> Any:
    """Also counts the tools before they are validated, which holds the GIL."""
    if isinstance(given, list) and len(given) <= limits.MESSAGES:
        kinds = "tool_search_output", "additional_tools"
        lists = (i.get("tools") for i in given if isinstance(i, dict) and i.get("type") in kinds)
        if sum(map(count_tools, lists)) > limits.MESSAGES:
            raise ValueError(f"its items may list {limits.MESSAGES} tools at most")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Items = Annotated[
    list[Item],
    Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True),
    BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
]
