"""What a chat's output may be: the grammar that constrains it, and how it is parsed."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from replica.errors import RequestError
from replica.structured_output.checker import GrammarChecker
from replica.structured_output.grammar import GrammarBuilder
from replica.structured_output.response_format import response_schema
from replica.text.formats.detection import TemplateFormats
from replica.text.formats.tool_formats import END_THINK, THINK
from replica.text.messages import Chat
from replica.text.output_parser import ParserConfig, ReasoningMode
from replica.text.tokenizer import Tokenizer

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_COMPOSITION_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}
_TAIL_TOKENS = 12  # enough to hold an empty pair of think tags


class OutputPlan(NamedTuple):
    grammar: str = ""
    parser_config: ParserConfig | None = None  # None: the output is all content
    banned_tokens: tuple[int, ...] = ()  # tokens that must not be sampled
    stop_tokens: tuple[int, ...] = ()  # that end the turn, beside the model's own end tokens


class OutputPlanner:
    """Thread-safe."""

    def __init__(
        self, formats: TemplateFormats, tokenizer: Tokenizer, compiler: GrammarChecker
    ) -> None:
        self._formats, self._tokenizer, self._compiler = formats, tokenizer, compiler
        self._tag_ids = formats.tag_ids

    def plan(self, chat: Chat, prompt: list[int]) -> OutputPlan:
        mode, functions = _resolve_tool_choice(chat)
        schema = response_schema(chat.response_format)
        reasoning, tool_format = self._reasoning_mode(prompt), self._formats.tool_format
        parallel = chat.parallel_tool_calls and mode != "named"

        builder = GrammarBuilder(self._tag_ids)
        alternatives, grammar = [], ""
        if schema is not None and mode in ("auto", "none"):
            alternatives.append(builder.json(schema))
        strict = {name for name, function in functions.items() if function.get("strict")}
        narrowed = len(functions) < len(chat.tools) + len(
            chat.loaded_tools
        )  # the prompt still lists the others
        # Under a plain `auto` the model is left free, and its calls are only parsed.
        constrain_calls = mode != "auto" or narrowed or bool(strict or alternatives)
        if mode != "none" and constrain_calls:
            schemas = {name: _arguments_schema(f, mode != "auto") for name, f in functions.items()}
            allow_text = mode == "auto" and not alternatives
            calls = builder.tool_calls(tool_format, schemas, strict, parallel, allow_text)
            alternatives.append(calls)
        if alternatives:
            grammar = self._compiler.check(builder.build(reasoning, alternatives))

        tag_tokens, parser_config = frozenset(self._tag_ids.values()), None
        if mode != "none":
            parser_config = ParserConfig(
                reasoning=reasoning,
                tool_format=tool_format,
                tool_names=frozenset(functions),
                parallel_tool_calls=parallel,
                json_content=schema is not None,
                kept_special_tokens=tag_tokens,
            )
        elif reasoning != "off":
            parser_config = ParserConfig(reasoning=reasoning, kept_special_tokens=tag_tokens)

        # With `none` the tools stay in the prompt, to keep its cache hit. Calls are banned if a
        # token of their own begins them.
        banned_tokens: tuple[int, ...] = ()
        if chat.tools and mode == "none" and tool_format.bot_token in self._tag_ids:
            banned_tokens = (self._tag_ids[tool_format.bot_token],)
        return OutputPlan(grammar, parser_config, banned_tokens)

    def _reasoning_mode(self, prompt: list[int]) -> ReasoningMode:
        if not self._formats.supports_reasoning:
            return "off"
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(THINK):
            return "started"
        return "off" if tail.endswith(END_THINK) else "optional"


def _resolve_tool_choice(chat: Chat) -> tuple[str, dict[str, Any]]:
    """Return `none`, `auto`, `required` or `named`, and the functions that may be called."""
    functions: dict[str, Any] = {}
    for index, tool in enumerate([*chat.tools, *chat.loaded_tools]):
        name, param = _function_name(tool), f"tools[{index}].function.name"
        if not _NAME.fullmatch(name):
            raise RequestError(f"{param} must be 1 to 128 letters, digits or _.:-", param)
        if functions.setdefault(name, tool["function"]) is not tool["function"]:
            raise RequestError(f"Two tools are named {name}.", param)
    mode: Any = chat.tool_choice
    names, named = list(functions), False
    if isinstance(mode, Mapping) and isinstance(allowed := mode.get("allowed_tools"), Mapping):
        listed = allowed.get("tools")
        mode = allowed.get("mode")
        names = [*map(_function_name, listed if isinstance(listed, list) else [None])]
    elif isinstance(mode, Mapping):
        mode, names, named = "named", [_function_name(mode)], True
    if mode not in ("none", "auto", "required") and not named:
        raise RequestError("tool_choice must be none, auto, required or a function.", "tool_choice")
    if missing := [name for name in names if name not in functions]:
        raise RequestError(
            f"tool_choice names {missing[0]!r:.130}, which is not in tools.", "tool_choice"
        )
    if mode == "required" and not names:
        raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
    if not names:
        return "none", {}
    return mode, {name: functions[name] for name in names}


def _function_name(tool: Any) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else ""


def _arguments_schema(function: Mapping[str, Any], forced: bool) -> Mapping[str, Any]:
    """The schema to enforce on a function's arguments: its own, if it is forced or strict."""
    if not (forced or function.get("strict")):
        return {"type": "object"}
    schema = {**(function.get("parameters") or _NO_PARAMETERS), "type": "object"}
    # Allow only the listed parameters where that is safe, or a model keeps inventing more.
    listed, required = schema.get("properties"), schema.get("required", [])
    can_close = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and not _COMPOSITION_KEYWORDS & {*schema}
    )
    can_close = can_close and all(
        isinstance(name, str) and name in schema["properties"] for name in required
    )
    if can_close:
        schema = {"additionalProperties": False} | schema
    return schema
