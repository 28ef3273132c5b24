"""Turns a chat into its prompt, the grammar of its answer, and what to read that answer for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from replica.errors import RequestError
from replica.input_processor import make_request
from replica.model_config.spec import ModelSpec
from replica.protocol.requests import GenerationRequest
from replica.structured_output.compiler import GrammarCompiler
from replica.structured_output.grammar import GrammarBuilder
from replica.text.chat_template import ChatTemplate
from replica.text.output_parser import ParserConfig
from replica.text.tokenizer import Tokenizer
from replica.text.tool_formats import END_THINK, THINK, Message, Tool

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_COMPOSING = {"allOf", "anyOf", "oneOf", "$ref"}
_TAIL = 12  # tokens, enough to hold an empty pair of think tags


@dataclass(frozen=True, kw_only=True)
class Chat:
    """The fields have the names and forms of OpenAI's."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class RenderedChat(NamedTuple):
    tokens: list[int]
    grammar: str = ""
    parser_config: ParserConfig | None = None  # None: it is all content
    banned: tuple[int, ...] = ()  # tokens that the answer must not have

    def to_request(
        self, spec: ModelSpec, request_id: str, options: Mapping[str, Any], end_token: int | None
    ) -> GenerationRequest:
        if self.banned and not options.get("use_beam_search"):
            bias = {**(options.get("logit_bias") or {}), **dict.fromkeys(self.banned, -100.0)}
            options = {**options, "logit_bias": bias}
        return make_request(spec, request_id, self.tokens, options, self.grammar, end_token)


class ChatRenderer:
    """Safe to use from several threads."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(tokenizer, spec.settings.chat_template)
        self._spec, self.compiler, self._tokenizer = spec, GrammarCompiler(spec), tokenizer
        self._tags = self.template.tags
        self._check = lru_cache(128)(self._compiles)

    def render(self, chat: Chat) -> RenderedChat:
        (mode, functions), schema = _choose(chat), _answer_schema(chat.response_format)
        check = partial(self._tokenizer.check_length, "messages", self._spec.max_length)
        check(sum(len(message["content"]) for message in chat.messages))
        tokens = self.template.encode(
            chat.messages, chat.tools, chat.chat_template_kwargs, check=check
        )
        thinking, syntax = self._thinking(tokens), self.template.syntax
        grammar, alternatives, text = GrammarBuilder(self._tags, self._tokenizer.added), [], ""
        if schema is not None and mode in ("auto", "none"):
            alternatives.append(grammar.json(schema, "response_format"))
        parallel = chat.parallel_tool_calls and mode != "named"
        strict = any(function.get("strict") for function in functions.values())
        if mode != "none" and (mode != "auto" or strict or alternatives):
            schemas = {name: _parameters(f, mode != "auto") for name, f in functions.items()}
            free = mode == "auto" and not alternatives
            alternatives.append(grammar.calls(syntax, schemas, parallel, after_text=free))
        if alternatives:
            text = grammar.text(thinking, alternatives)
            self._check(text, "response_format" if schema is not None else "tools")
        shown, parser_config = frozenset(self._tags.values()), None
        if mode != "none":
            parser_config = ParserConfig(
                thinking, syntax, frozenset(functions), parallel, schema is not None, shown
            )
        elif thinking != "no":
            parser_config = ParserConfig(thinking, shown=shown)
        # With `none` the tools stay in the prompt, which so stays in the cache.
        silenced = chat.tools and mode == "none" and syntax.marker in self._tags
        return RenderedChat(
            tokens, text, parser_config, (self._tags[syntax.marker],) if silenced else ()
        )

    def grammar(self, response_format: Mapping[str, Any] | None) -> str:
        """For the continuation of a raw prompt."""
        if (schema := _answer_schema(response_format)) is None:
            return ""
        grammar = GrammarBuilder({}, self._tokenizer.added)
        self._check(
            text := grammar.text("no", [grammar.json(schema, "response_format")]), "response_format"
        )
        return text

    def _compiles(self, grammar: str, param: str) -> None:
        self.compiler.compile(grammar, param)

    def _thinking(self, prompt: list[int]) -> Literal["no", "maybe", "begun"]:
        if not self.template.thinks:
            return "no"
        tail = self._tokenizer.decode(prompt[-_TAIL:]).rstrip()
        return "begun" if tail.endswith(THINK) else "no" if tail.endswith(END_THINK) else "maybe"


def _choose(chat: Chat) -> tuple[str, dict[str, Any]]:
    """Return `none`, `auto`, `required` or `named`, and the functions that may be called."""
    functions: dict[str, Any] = {}
    for index, tool in enumerate(chat.tools):
        name, param = _function_name(tool), f"tools[{index}].function.name"
        if not _NAME.fullmatch(name):
            raise RequestError(f"{param} must be 1 to 128 letters, digits or _.:-", param)
        if functions.setdefault(name, tool["function"]) is not tool["function"]:
            raise RequestError(f"Two tools are named {name}.", param)
    mode: Any = chat.tool_choice
    names = list(functions)
    if isinstance(mode, Mapping) and isinstance(allowed := mode.get("allowed_tools"), Mapping):
        listed = allowed.get("tools")
        mode, names = (
            allowed.get("mode"),
            [*map(_function_name, listed if isinstance(listed, list) else [None])],
        )
    elif isinstance(mode, Mapping):
        mode, names = "named", [_function_name(mode)]
    if mode not in ("none", "auto", "required", "named") or chat.tool_choice == "named":
        raise RequestError("tool_choice must be none, auto, required or a function.", "tool_choice")
    if missing := [name for name in names if name not in functions]:
        raise RequestError(
            f"tool_choice names {missing[0]!r:.130}, which is not in tools.", "tool_choice"
        )
    if mode == "required" and not names:
        raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
    return mode if names else "none", {name: functions[name] for name in names}


def _function_name(tool: Any) -> str:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else ""


def _parameters(function: Mapping[str, Any], forced: bool) -> Mapping[str, Any]:
    if not (forced or function.get("strict")):
        return {"type": "object"}
    schema = {**(function.get("parameters") or _NO_PARAMETERS), "type": "object"}
    # A function takes the parameters that it lists. Left open, a model would go on inventing more.
    listed, required = schema.get("properties"), schema.get("required", [])
    closes = isinstance(listed, dict) and isinstance(required, list) and not _COMPOSING & {*schema}
    closes = closes and all(
        isinstance(name, str) and name in schema["properties"] for name in required
    )
    return {"additionalProperties": False} | schema if closes else schema


def _answer_schema(form: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if form is None or form.get("type") == "text":
        return None
    if form.get("type") == "json_object":
        return {"type": "object"}
    described = form.get("json_schema") if form.get("type") == "json_schema" else None
    if not isinstance(described, Mapping):
        reason = (
            "response_format must be of type text, json_object, or json_schema with a json_schema."
        )
        raise RequestError(reason, "response_format")
    schema = described.get("schema")
    if not isinstance(schema, Mapping | None):
        raise RequestError(
            "response_format.json_schema.schema must be an object.", "response_format"
        )
    return {"type": "object"} if schema is None else schema
