"""The generic format, in which messages' text carries the tools, the calls and their results."""

import json
import re
from itertools import groupby
from typing import Any

from replica.text.formats.tool_formats import GENERIC
from replica.text.messages import Message, Tool

_PROMPT = """You can call these functions:

{tools}

To call one, answer in this form. You may make several calls in a row.
{call}"""
_RESULTS = "Each result comes back between <tool_response> and </tool_response>. "
_OTHERWISE = "If no function helps, answer in plain words."
_EXAMPLE = "the function's name", {"a parameter": "its value"}
_ENCODER = json.JSONEncoder(ensure_ascii=False)
_TAG = re.compile(r"<(?=/?tool_(call|response)>)")


def to_generic_messages(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Rewrite a conversation for the generic format, with no tool role and no `tool_calls`."""
    turns: list[Message] = []
    for from_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        consecutive = list(group)
        if from_user and any(message["role"] == "tool" for message in consecutive):
            # Some templates insist that roles alternate.
            turns.append({"role": "user", "content": "\n".join(map(as_text, consecutive))})
        else:
            for message in consecutive:
                turns.append(message | {"content": as_text(message)})
                turns[-1].pop("tool_calls", None)
    return with_tool_prompt(turns, tools, _write_call(*_EXAMPLE), _RESULTS)


def with_tool_prompt(
    messages: list[Message], tools: list[Tool], call: str, results: str = ""
) -> list[Message]:
    """Describe the tools, and show an example of a `call`."""
    if not tools:
        return messages
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    prompt = _PROMPT.format(tools=listed, call=call)
    return with_system_text(messages, f"{prompt}\n{results}{_OTHERWISE}")


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    """It comes before the request's own, which changes more often: agents end it with a date."""
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def as_text(message: Message) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{_TAG.sub('&lt;', message['content'])}\n</tool_response>"
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls") or ():
        function = call["function"]
        parts.append(_write_call(function["name"], parse_arguments(function["arguments"])))
    return "\n".join(parts)


def parse_arguments(arguments: Any) -> Any:
    """Parse a call's arguments. Invalid JSON, as when `max_tokens` cut it, stays a string."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _write_call(name: str, arguments: Any) -> str:
    return GENERIC.header(_json(name)[1:-1]) + _json(arguments) + GENERIC.call_end


def _json(value: Any) -> str:
    """JSON in which no string can spell one of the generic format's tags."""
    text = _ENCODER.encode(value)
    return _TAG.sub(r"\\u003c", text) if "<" in text else text
