"""A Messages request's tools: which are listed in the prompt, and which it describes later."""

import json
from typing import Any, Literal

from pydantic import BaseModel

from replica.errors import check_count
from replica.text.messages import Tool
from serve_app.api.chat.request import Function
from serve_app.api.messages.blocks import Block, read_blocks, refusal
from serve_app.http import limits

# How the types of the tools that Anthropic's servers run begin.
_SEARCH = "tool_search_tool"
_SERVER_TOOLS = _SEARCH, "web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset"


class ToolChoice(BaseModel, strict=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Toolbox:
    """A deferred tool never joins the prompt's list, so loading one leaves the prefix as it is."""

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self._listed: dict[str, Tool] = {}
        self._deferred: dict[str, Tool] = {}
        self._loaded: dict[str, Tool] = {}
        self._server_tools: set[str] = set()
        self._paths: dict[str, str] = {}
        blocks = list(read_blocks(tools, "tools"))
        self.cache_seconds = max((block.cache_seconds() for block in blocks), default=0)
        # No search runs here, so the model could never find the tools that wait for one.
        may_defer = not any(block.get("type", str, "").startswith(_SEARCH) for block in blocks)
        for block in blocks:
            if (name := self._declare(block)) is None:
                continue
            if name in self._listed or name in self._deferred:
                raise refusal(f"{block.path}.name", f"is {name!r:.130}, like another tool's")
            deferred = block.get("defer_loading", bool, False) and may_defer
            (self._deferred if deferred else self._listed)[name] = _function(block)

    @property
    def listed(self) -> list[Tool]:
        return list(self._listed.values())

    @property
    def loaded(self) -> list[Tool]:
        return list(self._loaded.values())

    def path(self, index: int) -> str:
        """Where the request defines a tool, by its index among the listed and then the loaded."""
        return self._paths[[*self._listed, *self._loaded][index]]

    def load(self, name: str) -> str:
        """Let the model call a tool, and return the text that tells it so."""
        if name in self._listed or name in self._loaded:
            return f"The tool {name} is available.\n"
        if name not in self._deferred:
            return f"The tool {name} is not available.\n"
        tool = self._loaded[name] = self._deferred[name]
        check_count("tools", len(self._listed) + len(self._loaded), limits.TOOLS, "entries")
        return f"This tool is now available: {json.dumps(tool['function'], ensure_ascii=False)}\n"

    def change(self, block: Block) -> str:
        """Apply a `tool_addition` or a `tool_removal`, and return its text."""
        tool = block.child("tool")
        if tool.kind == "tool_definition":
            if (name := self._declare(tool.child("definition"))) is None:
                return ""
            if name in self._listed:
                raise refusal(tool.path, f"defines {name!r:.130}, which is in tools already")
            self._deferred[name] = _function(tool.child("definition"))
            self._loaded.pop(name, None)
        elif tool.kind == "tool_reference":
            name = tool.get("name", str)
        else:
            return ""  # of an MCP server, which is Anthropic's to reach
        if block.kind == "tool_addition":
            return self.load(name)
        return f"The tool {name} is no longer available.\n"

    def choose(self, choice: ToolChoice) -> str | dict[str, Any]:
        """A `tool_choice` for the Chat."""
        if choice.type in ("auto", "none"):
            return choice.type
        if choice.type == "any":
            if not (self._listed or self._loaded):
                raise refusal("tool_choice", "is any, but no tool is given that the client runs")
            return "required"
        if choice.name is None:
            raise refusal("tool_choice.name", "is required")
        if choice.name in self._server_tools:
            problem = f"forces the server tool {choice.name!r:.130}, and this server runs no tools"
            raise refusal("tool_choice", problem)
        self.load(choice.name)
        return {"type": "function", "function": {"name": choice.name}}

    def _declare(self, block: Block) -> str | None:
        """A tool's name, or None for a server tool, which is left out."""
        kind = block.get("type", str, "custom")
        if kind.startswith(_SERVER_TOOLS):
            self._server_tools.add(block.get("name", str, ""))
            return None
        if kind != "custom" and block.fields.get("input_schema") is None:
            raise refusal(
                block.path,
                f"has the type {kind!r:.60}, whose parameters this model does not know. "
                "Give it a name, a description and an input_schema, and no type",
            )
        name = block.get("name", str)
        self._paths[name] = block.path
        return name


def _function(block: Block) -> Tool:
    description = block.get("description", str, "")
    if examples := block.fields.get("input_examples"):
        description += f"\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
    return Function.model_construct(
        name=block.get("name", str),
        description=description or None,
        parameters=block.get("input_schema", dict),
        strict=block.get("strict", bool, False) or None,
    ).for_template()
