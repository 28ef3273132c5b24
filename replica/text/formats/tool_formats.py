"""Each model family's tool-call format, and a generic prompt for templates that have none."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from replica.text.messages import Message, Tool

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """The literal text with which a model family writes tool calls.

    A turn's calls are `bot_token list_start CALL (separator CALL)* list_end`, and each CALL is
    `name_prefix NAME arguments_prefix ARGUMENTS call_end`.
    """

    name: str
    bot_token: str  # "beginning of tool calls"; empty if the format has none
    list_start: str = ""
    name_prefix: str = '{"name": "'  # empty if a call is not a JSON object
    arguments_prefix: str = '", "arguments": '
    call_end: str = "}"
    separator: str | None = None  # None: a turn has only one call
    list_end: str = ""
    tags: tuple[str, ...] = ()  # the parts that a vocabulary may have as single tokens
    short_ids: bool = False  # the template requires call ids of nine letters or digits

    def header(self, name: str) -> str:
        """The text before the arguments of a turn's first call."""
        return self.bot_token + self.list_start + self.name_prefix + name + self.arguments_prefix


HERMES = ToolCallFormat(
    name="Hermes",
    bot_token="<tool_call>",
    name_prefix='\n{"name": "',
    call_end="}\n</tool_call>",
    separator="\n<tool_call>",
    tags=("<tool_call>", "</tool_call>"),
)
MISTRAL_LIST = ToolCallFormat(
    name="Mistral",
    bot_token="[TOOL_CALLS]",
    list_start="[",
    separator=", ",
    list_end="]",
    tags=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = ToolCallFormat(
    name="Mistral",
    bot_token="[TOOL_CALLS]",
    name_prefix="",
    arguments_prefix="[ARGS]",
    call_end="",
    separator="[TOOL_CALLS]",
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
LLAMA3 = ToolCallFormat(name="Llama 3", bot_token="", arguments_prefix='", "parameters": ')
TOOL_FORMATS = (HERMES, MISTRAL_LIST, replace(MISTRAL_LIST, list_start=" ["), MISTRAL_ARGS, LLAMA3)
# For templates with no known format: a system prompt describes the tools and asks for this one.
GENERIC = replace(HERMES, name="generic")

_GENERIC_PROMPT = """You can call these functions:

{tools}

To call one, answer in this form. You may make several calls in a row.
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Each result comes back between <tool_response> and </tool_response>. If no function helps, answer \
in plain words."""
_GENERIC_TAG = re.compile(r"<(?=/?tool_(call|response)>)")


def to_template_messages(messages: list[Message], tool_format: ToolCallFormat) -> list[Message]:
    """Put earlier tool calls in the form that the chat template expects.

    Arguments are parsed, ids are shortened if need be, and parallel calls are split into turns for
    a format that allows one call in each. Results must already be in the order of their calls.
    """
    messages = [_convert_message(message, tool_format) for message in messages]
    return messages if tool_format.separator is not None else list(_split_parallel_calls(messages))


def to_generic_messages(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Rewrite a conversation for the generic format, with no tool role and no `tool_calls`."""
    turns: list[Message] = []
    for from_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        consecutive = list(group)
        if from_user and any(message["role"] == "tool" for message in consecutive):
            # Some templates insist that roles alternate.
            turns.append({"role": "user", "content": "\n".join(map(_as_text, consecutive))})
        else:
            for message in consecutive:
                plain = {key: value for key, value in message.items() if key != "tool_calls"}
                turns.append(plain | {"content": _as_text(message)})
    if not tools:
        return turns
    tool_prompt = _GENERIC_PROMPT.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{tool_prompt}"}, *turns[1:]]
    return [{"role": "system", "content": tool_prompt}, *turns]


def _as_text(message: Message) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{_GENERIC_TAG.sub('&lt;', message['content'])}\n</tool_response>"
    parts = [message["content"]]
    for call in message.get("tool_calls") or ():
        name, arguments = (
            _json(call["function"]["name"]),
            _parse_arguments(call["function"]["arguments"]),
        )
        parts.append(GENERIC.header(name[1:-1]) + _json(arguments) + GENERIC.call_end)
    return "\n".join(filter(None, parts))


def _json(value: Any) -> str:
    """JSON in which no string can spell one of the generic format's tags."""
    return _GENERIC_TAG.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def _parse_arguments(arguments: Any) -> Any:
    """Parse a call's arguments. Invalid JSON, as when `max_tokens` cut it, stays a string."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _convert_message(message: Message, tool_format: ToolCallFormat) -> Message:
    def shortened(call_id: str) -> str:
        digest = hashlib.blake2b(call_id.encode(errors="replace")).hexdigest()
        fits = len(call_id) == 9 and call_id.isalnum()
        return digest[:9] if tool_format.short_ids and not fits else call_id

    converted = {key: value for key, value in message.items() if key != "tool_calls"}
    if "tool_call_id" in message:
        converted["tool_call_id"] = shortened(message["tool_call_id"] or "")
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], _parse_arguments(call["function"]["arguments"])
        function = {"name": name, "arguments": arguments}
        entry = {"id": shortened(call.get("id") or ""), "type": "function", "function": function}
        converted.setdefault("tool_calls", []).append(entry)
    return converted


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
