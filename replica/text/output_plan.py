"""What a chat's output may be: the grammar that constrains it, and how it is parsed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from replica.errors import RequestError
from replica.structured_output.checker import GrammarChecker
from replica.structured_output.grammar import GrammarBuilder
from replica.structured_output.response_format import response_schema
from replica.text.formats.detection import TemplateFormats
from replica.text.formats.reasoning import ReasoningMode
from replica.text.formats.syntax import Parameters
from replica.text.formats.value_types import STRING, ParameterTypes
from replica.text.messages import Chat, check_tool_name
from replica.text.output_parser import ParserConfig
from replica.text.tokenizer import Tokenizer

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_COMPOSITION_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}


class WantedOutput(NamedTuple):
    """What a chat asks of its output. It is checked before anything is tokenized."""

    mode: str  # of its tool choice
    functions: dict[str, Any]  # that may be called
    schema: Mapping[str, Any] | None

    @classmethod
    def of(cls, chat: Chat) -> "WantedOutput":
        return cls(*_resolve_tool_choice(chat), response_schema(chat.response_format))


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
        self._formats, self._compiler = formats, compiler
        tool_format, tag_ids = formats.tool_format, formats.tag_ids
        # To llguidance, any other added token is only text.
        self._grammar_tags = {
            tag: token
            for tag, token in tag_ids.items()
            if token in tokenizer.special or (tag.startswith("<") and tag.endswith(">"))
        }
        reasoning_tags = formats.reasoning_format.tags
        self._reasoning_tokens = frozenset(tag_ids[tag] for tag in reasoning_tags if tag in tag_ids)
        if tool_format.channels:
            self._reasoning_tokens = frozenset(tag_ids.values())
        self._call_tokens = tuple(t for tag, t in tag_ids.items() if tag in tool_format.bot_token)
        turn_end = tokenizer.added.get(tool_format.turn_end)
        self._stop_tokens = () if turn_end is None else (turn_end,)

    def plan(self, chat: Chat, wanted: WantedOutput, prompt: Sequence[int]) -> OutputPlan:
        formats, (mode, functions, schema) = self._formats, wanted
        reasoning = formats.reasoning_mode(chat, prompt)
        grammar = self._grammar(chat, wanted, reasoning)
        # Gemma 4 may reopen the section that its prompt closed. Special tokens are no content.
        if reasoning == "off" and formats.escapes_reasoning_tags and formats.supports_reasoning:
            reasoning = "off" if grammar or chat.continue_final_message else "optional"
        config = ParserConfig(
            reasoning=reasoning,
            constrained=bool(grammar),
            reasoning_format=formats.reasoning_format,
            json_content=schema is not None,
            kept_special_tokens=self._reasoning_tokens,
        )
        if mode == "none":
            # The tools stay in the prompt, to keep its cache hit. Calls are banned if a token of
            # their own begins them.
            banned = self._call_tokens if chat.tools or chat.loaded_tools else ()
            parser_config = None if reasoning == "off" else config
            return OutputPlan(grammar, parser_config, banned, self._stop_tokens)
        types = {}
        if isinstance(formats.tool_format.syntax, Parameters):
            types = {name: ParameterTypes.of(f.get("parameters")) for name, f in functions.items()}
            types |= dict.fromkeys(chat.input_grammars, ParameterTypes({"input": STRING}))
        config = replace(
            config,
            tool_format=formats.tool_format,
            tool_names=frozenset(functions),
            parameter_types=types,
            parallel_tool_calls=chat.parallel_tool_calls and mode != "named",
            kept_special_tokens=frozenset(formats.tag_ids.values()),
        )
        return OutputPlan(grammar, config, (), self._stop_tokens)

    def _grammar(self, chat: Chat, wanted: WantedOutput, reasoning: ReasoningMode) -> str:
        mode, functions, schema = wanted
        tool_format, alternatives = self._formats.tool_format, []
        builder = GrammarBuilder(self._grammar_tags, self._formats.reasoning_format)
        if schema is not None and mode in ("auto", "none"):
            alternatives.append(builder.answer(reasoning, builder.json(schema)))

        def arguments(name: str) -> str:
            function, syntax = functions[name], tool_format.syntax
            if name in chat.input_grammars:
                return builder.tool_input(chat.input_grammars[name], name, syntax)
            enforced = _arguments_schema(function, mode != "auto")
            return builder.json(enforced, name, bool(function.get("strict")), syntax)

        has_strict = any(f.get("strict") or n in chat.input_grammars for n, f in functions.items())
        narrowed = len(functions) < len(chat.tools) + len(chat.loaded_tools)
        # Under a plain `auto` the model is left free, and its calls are only parsed.
        if mode != "none" and (mode != "auto" or narrowed or has_strict or alternatives):
            rules = {name: arguments(name) for name in functions}
            parallel = chat.parallel_tool_calls and mode != "named"
            allow_text = mode == "auto" and not alternatives
            calls = builder.tool_calls(reasoning, tool_format, rules, parallel, allow_text)
            alternatives.append(calls)
        return self._compiler.check(builder.build(reasoning, alternatives)) if alternatives else ""


def _resolve_tool_choice(chat: Chat) -> tuple[str, dict[str, Any]]:
    """Return `none`, `auto`, `required` or `named`, and the functions that may be called."""
    functions: dict[str, Any] = {}
    for index, tool in enumerate([*chat.tools, *chat.loaded_tools]):
        name, param = _function_name(tool), f"tools[{index}].function.name"
        check_tool_name(name, param)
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
