"""A tool as /v1/responses declares it."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, model_validator

from replica.text.messages import TextGrammar
from serve_app.api.chat.request import Function

# The tools that OpenAI runs on its own servers.
HostedType = Literal[
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "video_read",
    "programmatic_tool_calling",
]
HOSTED = get_args(HostedType)
_FIELDS = {
    "function": ("name", "description", "parameters", "strict", "defer_loading"),
    "custom": ("name", "description", "format", "defer_loading"),
    "namespace": ("name", "description", "tools"),
    "tool_search": ("description", "parameters", "execution"),
}


class InputFormat(BaseModel, strict=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> "InputFormat":
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("a grammar needs a syntax and a definition")
        return self


class _AnyTool(BaseModel, strict=True):
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    defer_loading: Any = Field(None, json_schema_extra={"type": ["boolean", "null"]})

    @model_validator(mode="before")
    @classmethod
    def _own_fields(cls, given: Any) -> Any:
        """A field of another type of tool is ignored, like any unknown one."""
        if not isinstance(given, dict) or not isinstance(kind := given.get("type"), str):
            return given
        names = "type", *_FIELDS.get(kind, ())
        return {name: given[name] for name in names if given.get(name) is not None}

    @property
    def grammar(self) -> TextGrammar | None:
        form = self.format
        if form and form.type == "grammar" and form.syntax and form.definition is not None:
            return TextGrammar(form.syntax, form.definition)
        return None


class NamespaceMember(_AnyTool):
    type: Literal["function", "custom"]


class ResponsesTool(_AnyTool):
    type: Literal["function", "custom", "namespace", "tool_search", HostedType]
    tools: Annotated[list[NamespaceMember], Field(fail_fast=True)] = []
    execution: Literal["server", "client"] = "server"

    @property
    def is_hosted(self) -> bool:
        return self.type in HOSTED or (self.type == "tool_search" and self.execution == "server")


def count_tools(given: Any) -> int:
    """In a list that is not yet validated, with those in namespaces."""
    if not isinstance(given, list):
        return 0
    groups = (t.get("tools") for t in given if isinstance(t, dict) and t.get("type") == "namespace")
    return len(given) + sum(len(group) for group in groups if isinstance(group, list))


def echoed(tool: ResponsesTool | NamespaceMember) -> dict[str, Any]:
    """The tool as a reply lists it."""
    fields = {name: getattr(tool, name) for name in ("type", *_FIELDS[tool.type])}
    fields["defer_loading"] = tool.defer_loading is True or None
    if tool.format:
        fields["format"] = tool.format.model_dump(exclude_none=True)
    if isinstance(tool, ResponsesTool) and tool.type == "namespace":
        fields |= {"description": tool.description or "", "tools": [*map(echoed, tool.tools)]}
    nullable = Function.model_fields if tool.type == "function" else ()
    return {name: value for name, value in fields.items() if value is not None or name in nullable}
