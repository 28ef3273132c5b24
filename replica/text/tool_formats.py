"""How families of models write tool calls, and the prompt for a model that knows of none."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]  # as OpenAI's, with `content` a text
Tool: TypeAlias = dict[str, Any]  # as OpenAI's

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolCallFormat:
    """marker, start, then for each call: opening, NAME, middle, ARGUMENTS, closing. Then end."""

    marker: str
    start: str = ""
    opening: str = '{"name": "'
    middle: str = '", "arguments": '
    closing: str = "}"
    between: str | None = None  # two calls. With None, a turn has one.
    end: str = ""
    tags: tuple[str, ...] = ()  # the parts of all this that a vocabulary may have as one token
    short_ids: bool = False  # its template wants nine letters or digits

    def head(self, name: str) -> str:
        return self.marker + self.start + self.opening + name + self.middle


HERMES = ToolCallFormat(
    "<tool_call>",
    opening='\n{"name": "',
    closing="}\n</tool_call>",
    between="\n<tool_call>",
    tags=("<tool_call>", "</tool_call>"),
)
_MISTRAL = ToolCallFormat(
    "[TOOL_CALLS]", "[", between=", ", end="]", tags=("[TOOL_CALLS]",), short_ids=True
)
TOOL_FORMATS = (
    HERMES,
    _MISTRAL,
    replace(_MISTRAL, start=" ["),
    ToolCallFormat(
        "[TOOL_CALLS]",
        "",
        "",
        "[ARGS]",
        "",
        "[TOOL_CALLS]",
        "",
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        True,
    ),
    ToolCallFormat("", middle='", "parameters": '),  # Llama 3
)
GENERIC = replace(HERMES)  # told from it by identity

_GENERIC_PROMPT = """You can call these functions:

{tools}

To call one, answer in this form. You may make several calls in a row.
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Each result comes back between <tool_response> and </tool_response>. If no function helps, answer \
in plain words."""
_GENERIC_TAG = re.compile(r"<(?=/?tool_(call|response)>)")


def for_template(messages: list[Message], syntax: ToolCallFormat) -> list[Message]:
    """Earlier calls as templates want them: parsed, and no more than a turn may have."""
    messages = [_converted(message, syntax) for message in messages]
    return messages if syntax.between is not None else list(_one_call_a_turn(messages))


def as_plain_turns(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """The same conversation with only the system, user and assistant roles."""
    turns: list[Message] = []
    for from_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if from_user and any(message["role"] == "tool" for message in run):
            # Some templates insist that roles take turns.
            turns.append({"role": "user", "content": "\n".join(map(_as_text, run))})
        else:
            plain = ({k: v for k, v in m.items() if k != "tool_calls"} for m in run)
            turns += (p | {"content": _as_text(m)} for p, m in zip(plain, run, strict=True))
    if not tools:
        return turns
    listed = _GENERIC_PROMPT.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{listed}"}, *turns[1:]]
    return [{"role": "system", "content": listed}, *turns]


def _as_text(message: Message) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{_GENERIC_TAG.sub('&lt;', message['content'])}\n</tool_response>"
    parts = [message["content"]]
    for call in message.get("tool_calls") or ():
        name, arguments = _json(call["function"]["name"]), _parsed(call["function"]["arguments"])
        parts.append(GENERIC.head(name[1:-1]) + _json(arguments) + GENERIC.closing)
    return "\n".join(filter(None, parts))


def _json(value: Any) -> str:
    return _GENERIC_TAG.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def _parsed(arguments: Any) -> Any:
    """Arguments that `max_tokens` has cut short stay as they are."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _converted(message: Message, syntax: ToolCallFormat) -> Message:
    def shortened(call_id: str) -> str:
        digest = hashlib.blake2b(call_id.encode(errors="replace")).hexdigest()
        fits = len(call_id) == 9 and call_id.isalnum()
        return digest[:9] if syntax.short_ids and not fits else call_id

    converted = {key: value for key, value in message.items() if key != "tool_calls"}
    if "tool_call_id" in message:
        converted["tool_call_id"] = shortened(message["tool_call_id"])
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], _parsed(call["function"]["arguments"])
        function = {"name": name, "arguments": arguments}
        entry = {"id": shortened(call.get("id", "")), "type": "function", "function": function}
        converted.setdefault("tool_calls", []).append(entry)
    return converted


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each of a turn's calls becomes a turn, and is followed by its result."""
    owed: list[Message] = []
    for index, message in enumerate(messages):
        if owed:
            owed.pop()
            continue
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        for result in messages[index + 1 : index + 1 + len(calls)]:
            if result["role"] != "tool":
                break
            owed.append(result)
        order = {call["id"]: number for number, call in enumerate(calls)}
        owed.sort(key=lambda result: order.get(result.get("tool_call_id"), 0))
        for number, call in enumerate(calls):
            yield message | {"tool_calls": [call], "content": "" if number else message["content"]}
            yield from owed[number : number + 1]
