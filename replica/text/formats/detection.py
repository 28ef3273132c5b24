"""Probes a chat template for its tool-call and reasoning formats, and for its control tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from replica.text.formats.tool_formats import (
    END_THINK,
    GENERIC,
    THINK,
    TOOL_FORMATS,
    to_generic_messages,
    to_template_messages,
)
from replica.text.messages import Message, Tool
from replica.text.tokenizer import Tokenizer

# Probes: conversations that are rendered at start-up, to see what the template does with them.
_ID, _NAME, _DESCRIPTION = "a1b2c3d4e", "probe", "Probes the template."
_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"name": _NAME, "description": _DESCRIPTION, "parameters": _SCHEMA}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"a": "a"}}}
_TOOL_TURNS: list[Message] = [
    _TURNS[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a", "tool_call_id": _ID},
]


class TemplateInputs(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    variables: dict[str, Any]


class TemplateFormats:
    def __init__(self, probe: Callable[..., str], tokenizer: Tokenizer, source: str) -> None:
        """`probe` is `ChatTemplate.probe`, and `source` the template's text."""
        plain = probe(_TURNS, [])
        with_tools = probe(_TOOL_TURNS, [{"type": "function", "function": _TOOL}])
        written = with_tools.replace(f"[CALL_ID]{_ID}", "") if _DESCRIPTION in with_tools else ""
        self.tool_format = next((f for f in TOOL_FORMATS if f.header(_NAME) in written), GENERIC)
        self.supports_reasoning = THINK in tokenizer.added or END_THINK in source
        # Not all of the tokens that frame turns are flagged as special.
        framing = tokenizer.encode(plain + with_tools + THINK + END_THINK, add_special_tokens=False)
        added = {token for text, token in tokenizer.added.items() if text.strip()}
        control = tokenizer.special | added.intersection(framing)
        self.control_tokens = control  # which no text of a request may spell
        # The generic prompt is a message's text, so it cannot hold a control token.
        unusable = control if self.tool_format is GENERIC else frozenset()
        tags = [tag for tag in self.tool_format.tags if tokenizer.added.get(tag) not in unusable]
        # The tool-call and reasoning tags that are single tokens, with their ids.
        self.tag_ids = {
            t: tokenizer.added[t] for t in (*tags, THINK, END_THINK) if t in tokenizer.added
        }

    def adapt(self, messages: list[Message], tools: list[Tool]) -> TemplateInputs:
        """A conversation's calls, results, reasoning and tools, as this template renders them.

        It may add a leading system message. The caller folds that in, if there is no such role.
        """
        if self.supports_reasoning:
            messages = [*map(_split_reasoning, messages)]
        if self.tool_format is not GENERIC:
            return TemplateInputs(to_template_messages(messages, self.tool_format), tools, {})
        return TemplateInputs(to_generic_messages(messages, tools), [], {})


def _split_reasoning(message: Message) -> Message:
    """Move a leading <think> section from an assistant's content to `reasoning_content`.

    Templates look for the tags in the content, and would not find them once they are escaped.
    """
    if message["role"] != "assistant" or not message["content"].lstrip().startswith(THINK):
        return message
    reasoning, found, content = message["content"].lstrip()[len(THINK) :].partition(END_THINK)
    split = {"reasoning_content": reasoning.strip("\n"), "content": content.lstrip("\n")}
    return message | split if found else message
