"""A coding agent's conversation, in which it reads Python's own library, as each API spells it."""

import json
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TypeAlias

Body: TypeAlias = dict[str, Any]

_SYSTEM = "You are a coding agent. Read a file before you change it, and keep each change small."
_TASK = "Find where this library catches an exception and hides it, and tell me about each place."
_RESULT_CHARACTERS = 800
_TOOLS = {
    "read_file": ("Read lines of a file.", {"path": "string", "line": "integer"}),
    "edit_file": ("Replace text in a file.", {"path": "string", "old": "string", "new": "string"}),
    "run": ("Run a shell command, and return its output.", {"command": "string"}),
}


class Step(NamedTuple):
    """The assistant's text and call, and the call's result."""

    text: str
    call_id: str
    arguments: dict[str, Any]
    result: str


def steps() -> Iterator[Step]:
    rng = Random(0)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(errors="replace")
        for start in range(0, len(source) - _RESULT_CHARACTERS, _RESULT_CHARACTERS):
            line = source.count("\n", 0, start) + 1
            yield Step(
                text=f"Nothing is hidden so far. I will read {path.name} from line {line}.",
                call_id=f"call_{rng.randbytes(12).hex()}",  # as the server makes them
                arguments={"path": f"lib/{path.name}", "line": line},
                result=source[start : start + _RESULT_CHARACTERS],
            )


def _functions(schema_field: str) -> Iterator[Body]:
    for name, (description, types) in _TOOLS.items():
        properties = {parameter: {"type": kind} for parameter, kind in types.items()}
        schema = {"type": "object", "properties": properties, "required": [*types]}
        yield {"name": name, "description": description, schema_field: schema}


def _chat(history: Sequence[Step]) -> Body:
    messages: list[Body] = [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": _TASK},
    ]
    for step in history:
        function = {"name": "read_file", "arguments": json.dumps(step.arguments)}
        call = {"id": step.call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": step.text, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": step.call_id, "content": step.result})
    tools = [{"type": "function", "function": function} for function in _functions("parameters")]
    return {"messages": messages, "tools": tools, "max_tokens": 1}


def _responses(history: Sequence[Step]) -> Body:
    items: list[Body] = [{"role": "user", "content": _TASK}]
    for step in history:
        call = {"name": "read_file", "arguments": json.dumps(step.arguments)}
        items += [
            {"role": "assistant", "content": [{"type": "output_text", "text": step.text}]},
            {"type": "function_call", "call_id": step.call_id, **call},
            {"type": "function_call_output", "call_id": step.call_id, "output": step.result},
        ]
    tools = [{"type": "function", "strict": False, **tool} for tool in _functions("parameters")]
    return {"instructions": _SYSTEM, "input": items, "tools": tools, "max_output_tokens": 1}


def _messages(history: Sequence[Step]) -> Body:
    turns: list[Body] = [{"role": "user", "content": [{"type": "text", "text": _TASK}]}]
    for step in history:
        text = {"type": "text", "text": step.text}
        call = {"type": "tool_use", "id": step.call_id, "name": "read_file"}
        result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
        turns.append({"role": "assistant", "content": [text, call | {"input": step.arguments}]})
        turns.append({"role": "user", "content": [result]})
    turns[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    tools = [*_functions("input_schema")]
    return {"system": _SYSTEM, "messages": turns, "tools": tools, "max_tokens": 1}


class Api(NamedTuple):
    path: str
    body: Callable[[Sequence[Step]], Body]  # asks for one token


APIS = {
    "chat": Api("/v1/chat/completions", _chat),
    "responses": Api("/v1/responses", _responses),
    "messages": Api("/v1/messages", _messages),
}
