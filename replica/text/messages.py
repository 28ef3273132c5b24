"""A chat request's prompt, in the one form into which every API is translated."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from replica.errors import RequestError

Message: TypeAlias = dict[str, Any]  # in OpenAI's form, with `content` a string
Tool: TypeAlias = dict[str, Any]  # in OpenAI's form

MAX_TOOL_NAME_LENGTH = 128
_TOOL_NAME = re.compile(rf"[\w.:-]{{1,{MAX_TOOL_NAME_LENGTH}}}", re.ASCII)


class TextGrammar(NamedTuple):
    """What the free text of a custom tool must match."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A chat request's prompt fields, named and shaped as in OpenAI's and vLLM's APIs."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    # By a tool's name. Such a tool has one parameter, the string `input`, which must match.
    input_grammars: Mapping[str, TextGrammar] = field(default_factory=dict)
    # May be called, but are not in the prompt's list: a tool search's result describes them.
    loaded_tools: list[Tool] = field(default_factory=list)
    response_format: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None  # "none" turns reasoning off
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # then there is no generation prompt
    truncation: str = "disabled"
    # (message, characters) where a client says that shared text ends, within a message's content.
    inner_marks: Sequence[tuple[int, int]] = ()


def check_tool_name(name: str | None, param: str) -> str:
    if name is None or not _TOOL_NAME.fullmatch(name):
        reason = f"must be 1 to {MAX_TOOL_NAME_LENGTH} letters, digits or _.:-"
        raise RequestError(f"{param} {reason}", param)
    return name
