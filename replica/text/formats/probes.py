"""Renders small conversations at start-up, to see what a chat template does with them."""

import json
from collections.abc import Callable, Collection
from typing import Any, Literal

from replica.text.formats.history import Layout
from replica.text.formats.reasoning import REASONING_FORMATS, ReasoningFormat
from replica.text.formats.syntax import Literals, Parameters, ToolCallFormat
from replica.text.formats.tool_formats import KNOWN_BY_TAGS, TOOL_FORMATS
from replica.text.messages import Message, Tool

_ID, _NAME, _DESCRIPTION = "a1b2c3d4e", "probe", "Probes the template."
_KEY, _TEXT, _RESULT = "probed", "Some text.", "A result."
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_FUNCTION = {"name": _NAME, "description": _DESCRIPTION, "parameters": _SCHEMA}
PROBE_TOOLS: list[Tool] = [{"type": "function", "function": _FUNCTION}]
_USER, _ASSISTANT, _SYSTEM = ({"role": r, "content": "a"} for r in ("user", "assistant", "system"))
_ARGUMENTS: dict[Literal["object", "string"], Any] = {
    "object": {_KEY: "a"},
    "string": json.dumps({_KEY: "a"}),
}


class Probes:
    def __init__(self, probe: Callable[..., str], added: Collection[str], source: str) -> None:
        """`probe` is `ChatTemplate.probe`, `added` has the added tokens, `source` the template."""
        self._probe, self._added, self._source = probe, added, source

    def layout(self) -> Layout | None:
        """None if the template has no known format, or would lose a part of a tool loop."""
        tools_in = self._tools_in()
        written = {form: self._loop(arguments) for form, arguments in _ARGUMENTS.items()}
        arguments_as = next((form for form, text in written.items() if _KEY in text), None)
        if arguments_as:
            text = written[arguments_as].replace(f"[CALL_ID]{_ID}", "")
            found = (f for f in TOOL_FORMATS if _signature(f) in text)
        else:
            found = (f for f in KNOWN_BY_TAGS if self._signs_of(f) + bool(tools_in) >= 2)
        arguments = _ARGUMENTS[arguments_as or "object"]
        role = next((r for r in ("tool", "environment") if _RESULT in self._loop(arguments, r)), "")
        if not (role and (tool_format := next(found, None))):
            return None
        if not tools_in and tool_format.bot_token not in self._added:
            return None  # no sign that the model, rather than its template, knows the format
        two_steps = self._loop(arguments, steps=2, content=_TEXT)
        if tool_format in KNOWN_BY_TAGS and two_steps.count(_TEXT) < 2:
            arguments_as = None  # DeepSeek-R1's writes only a conversation's first call in full
        bare = [{"type": "function", "function": {"name": _NAME}}]
        late = [_USER, _ASSISTANT, {"role": role, "content": _RESULT, "tool_call_id": _ID}]
        return Layout(
            tool_format=tool_format,
            tools_in=tools_in,
            arguments_as=arguments_as,
            result_role=role,
            takes_bare_tools=bool(self._probe([_USER], bare)),
            takes_late_results=_RESULT in self._probe(late, PROBE_TOOLS),
            text_follows_results=_TEXT
            in self._loop(arguments, content=_TEXT).partition(_RESULT)[2],
        )

    def reasoning_format(self) -> ReasoningFormat | None:
        named = (f for f in REASONING_FORMATS if f.start in self._source or f.end in self._source)
        known = (f for f in REASONING_FORMATS if f.start in self._added)
        if not (found := next(named, None) or next(known, None)):
            return None
        # GLM-4.5 begins with a newline, which a grammar must allow.
        opening = f"{self._probe([_USER], [], True)}\n{found.start}"
        if self._probe([_USER, _ASSISTANT], []).startswith(opening):
            return found._replace(start=f"\n{found.start}")
        return found

    def reasoning_field(self, reasoning: ReasoningFormat) -> str | None:
        """The field of a message from which the template shows reasoning, which may be content."""
        for field in "reasoning_content", "reasoning":  # transformers fills in `thinking` itself
            shown = self._probe([_USER, _ASSISTANT | {field: _TEXT}], [], enable_thinking=True)
            if _TEXT in shown + self._loop(_ARGUMENTS["object"], "tool", 1, **{field: _TEXT}):
                return field
        inline = _ASSISTANT | {"content": f"{reasoning.start}{_TEXT}{reasoning.end}a"}
        expects_tags = any(tag in self._source for tag in reasoning.tags)
        return "content" if expects_tags and _TEXT in self._probe([_USER, inline], []) else None

    def ends_with_message(self) -> bool:
        """Whether a prompt ends with its last message's text, with nothing of the template's."""
        return self._probe([_USER | {"content": _TEXT}], [], True).rstrip().endswith(_TEXT)

    def framing(self) -> str:
        """Text with every tag that the template puts around turns, tools and results."""
        system = _SYSTEM | {"tools": "a", "functions": "a"}
        plain = self._probe([system, _USER], [], True) + self._probe([_USER, _ASSISTANT, _USER], [])
        return plain + "".join(map(self._loop, _ARGUMENTS.values()))

    def _tools_in(self) -> Literal["variable", "tools", "functions"] | None:
        if _DESCRIPTION in self._probe([_USER], PROBE_TOOLS):
            return "variable"
        fields: tuple[Literal["tools", "functions"], ...] = "tools", "functions"
        shown = (f for f in fields if _TEXT in self._probe([_SYSTEM | {f: _TEXT}, _USER], []))
        return next(shown, None)

    def _signs_of(self, tool_format: ToolCallFormat) -> int:
        places = self._added, self._source
        return sum(all(tag in place for tag in tool_format.tags) for place in places)

    def _loop(
        self, arguments: Any, result_role: str = "tool", steps: int = 1, **fields: Any
    ) -> str:
        call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        step: list[Message] = [
            {"role": "assistant", "content": "", "tool_calls": [call], **fields},
            {"role": result_role, "content": _RESULT, "tool_call_id": _ID},
        ]
        return self._probe([_USER, *step * steps], PROBE_TOOLS)


def _signature(tool_format: ToolCallFormat) -> str:
    """How the probe's call begins in this format."""
    header, syntax = tool_format.header(_NAME), tool_format.syntax
    if isinstance(syntax, Parameters):
        return header + syntax.key_start + _KEY + syntax.key_end + syntax.padding
    return header + syntax.start if isinstance(syntax, Literals) else header
