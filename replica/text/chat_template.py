"""A chat template, and what trying it out shows: its control tokens, and how it writes calls."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from replica.errors import RequestError, SetupError
from replica.text.escaping import Escaper
from replica.text.tokenizer import Tokenizer, check_unicode
from replica.text.tool_formats import (
    END_THINK,
    GENERIC,
    THINK,
    TOOL_FORMATS,
    Message,
    Tool,
    as_plain_turns,
    for_template,
)

_ID, _NAME, _PURPOSE = "a1b2c3d4e", "probe", "Probes the template."
_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"name": _NAME, "description": _PURPOSE, "parameters": _SCHEMA}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"a": "a"}}}
_LOOP: list[Message] = [
    _TURNS[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "a", "tool_call_id": _ID},
]


class ChatTemplate:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        """`source` takes the place of the model's own template."""
        self._tokenizer, self._loaded, self._source = tokenizer, tokenizer.loaded, source
        renderers = self._loaded.apply_chat_template, render_jinja_template
        self._reserved = {name for f in renderers for name in inspect.signature(f).parameters}
        self._reserved |= {"messages", "self", *self._loaded.special_tokens_map}

        plain = self._try(_TURNS, [])
        loop = self._try(_LOOP, [{"type": "function", "function": _TOOL}])
        written = loop.replace(f"[CALL_ID]{_ID}", "") if _PURPOSE in loop else ""
        self.syntax = next((s for s in TOOL_FORMATS if s.head(_NAME) in written), GENERIC)
        self._has_system = _PURPOSE in self._try(
            [{"role": "system", "content": _PURPOSE}, *_TURNS], []
        )
        self.thinks = THINK in tokenizer.added or END_THINK in str(
            source or self._loaded.chat_template
        )
        # Not all of the tokens that frame turns are flagged as special.
        framing = tokenizer.encode(plain + loop + THINK + END_THINK, add_special_tokens=False)
        markers = {token for text, token in tokenizer.added.items() if text.strip()}
        control = tokenizer.special | markers.intersection(framing)
        self._escaper = Escaper(tokenizer.backend, control)
        # The generic prompt is a message's text, so it cannot hold a control token.
        unusable = control if self.syntax is GENERIC else frozenset()
        tags = [tag for tag in self.syntax.tags if tokenizer.added.get(tag) not in unusable]
        self.tags = {
            t: tokenizer.added[t] for t in (*tags, THINK, END_THINK) if t in tokenizer.added
        }

    def encode(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        check: Callable[[int], None] | None = None,
    ) -> list[int]:
        """Tokenize a conversation. Only the template can write special tokens, BOS among them."""
        text = self.render(messages, tools, variables, add_generation_prompt, escape=True)
        check_unicode(text, "messages")
        if check:  # of its length, before the cost of tokenizing
            check(len(text))
        return self._escaper.encode(text)

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        escape: bool = False,
    ) -> str:
        if not (self._source or self._loaded.chat_template):
            reason = "The model has no chat template: send it a prompt, or set chat_template."
            raise RequestError(reason, "messages")
        if reserved := self._reserved.intersection(variables or ()):
            reason = f"chat_template_kwargs cannot set {min(reserved)}."
            raise RequestError(reason, "chat_template_kwargs")
        try:
            parts: Any = [*self._adapted(messages, tools or []), dict(variables or {})]
            turns, listed, named = self._escaper.escape_all(parts) if escape else parts
            return self._apply(turns, listed, add_generation_prompt, named)
        except Exception as error:  # a template is a program, and these are its inputs
            reason = f"The model's chat template refuses these messages: {error}"
            raise RequestError(reason, "messages") from error

    def _adapted(self, messages: list[Message], tools: list[Tool]) -> tuple[Any, Any]:
        if self.thinks:
            messages = [*map(_with_reasoning_apart, messages)]
        if self.syntax is not GENERIC:
            return for_template(messages, self.syntax), tools
        turns = as_plain_turns(messages, tools)
        if tools and not self._has_system and len(turns) > 1:
            system, first, *rest = turns
            turns = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return turns, []

    def _apply(
        self, messages: list[Message], tools: list[Tool], prompts: bool, variables: dict[str, Any]
    ) -> str:
        return str(
            self._loaded.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=prompts,
                **variables,
            )
        )

    def _try(self, messages: list[Message], tools: list[Tool]) -> str:
        try:
            return self._apply(messages, tools, False, {})
        except Exception as error:
            if self._source and isinstance(error, jinja2.TemplateSyntaxError):
                raise SetupError(f"chat_template, line {error.lineno}: {error.message}") from None
            return ""


def _with_reasoning_apart(message: Message) -> Message:
    """Templates look for the tags in an assistant's content, where they would be escaped."""
    if message["role"] != "assistant" or not message["content"].lstrip().startswith(THINK):
        return message
    reasoning, found, content = message["content"].lstrip()[len(THINK) :].partition(END_THINK)
    apart = {"reasoning_content": reasoning.strip("\n"), "content": content.lstrip("\n")}
    return message | apart if found else message
