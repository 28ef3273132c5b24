"""Renders and tokenizes a conversation through the model's chat template."""

import inspect
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from replica.errors import RequestError, SetupError, TooLongError
from replica.memo import NO_MEMO, Memo
from replica.protocol.token_ids import TokenIds
from replica.text.formats.detection import TemplateFormats
from replica.text.formats.history import plain_schemas
from replica.text.messages import Chat, Message, Tool
from replica.text.pieces import TokenLimit
from replica.text.template.effort import EffortControls
from replica.text.template.escaping import Escaper
from replica.text.template.roles import Roles
from replica.text.template.sandbox import speed_up
from replica.text.template.tool_results import Pairing
from replica.text.tokenizer import Tokenizer, check_unicode

# In a chat's messages, tools and variables. Each takes a token or more.
MAX_JSON_VALUES = 1 << 19
_CONTAINERS = dict, list


class ChatTemplate:
    """Thread-safe."""

    def __init__(
        self, tokenizer: Tokenizer, source: str | None = None, tools_first: bool = False
    ) -> None:
        """`source` overrides the model's own template. `tools_first` is the setting."""
        self._hf_tokenizer, self._source = tokenizer.hf_tokenizer, source
        self._tokenizer = tokenizer
        renderers = self._hf_tokenizer.apply_chat_template, render_jinja_template
        self._reserved = {name for f in renderers for name in inspect.signature(f).parameters}
        self._reserved |= {"messages", "self", *self._hf_tokenizer.special_tokens_map}

        question = [{"role": "user", "content": "Probe."}]
        self._wants_parts = False  # as the templates of some vision models do
        if "Probe." not in self.probe(question, []):
            self._wants_parts = True
            self._wants_parts = "Probe." in self.probe(question, [])
        text = str(source or self._hf_tokenizer.chat_template)
        self.formats = TemplateFormats(self.probe, tokenizer, text)
        self._escaper = Escaper(tokenizer.backend, self.formats.control_tokens)
        self._roles = Roles(self._probe_adapted, tools_first)
        self._effort = EffortControls(partial(self.probe, question, [], True), text)

    def encode(self, chat: Chat, limit: TokenLimit | None = None) -> list[int]:
        return self.encode_prompt(chat, limit).tolist()

    def encode_prompt(
        self, chat: Chat, limit: TokenLimit | None = None, memo: Memo = NO_MEMO
    ) -> TokenIds:
        """Tokenize a conversation. Only the template can write special tokens, BOS among them."""
        if limit:
            self._tokenizer.check_length(limit, sum(len(m["content"]) for m in chat.messages))
        text = self.render(chat, escape=True)
        if limit:
            self._tokenizer.check_length(limit, self._escaper.restored_length(text))
        check_unicode(text, "messages")
        return self._escaper.encode(text, limit, memo)

    def render(self, chat: Chat, escape: bool = False) -> str:
        if not (self._source or self._hf_tokenizer.chat_template):
            reason = "The model has no chat template: send it a prompt, or set chat_template."
            raise RequestError(reason, "messages")
        given = chat.chat_template_kwargs or {}
        if reserved := self._reserved.intersection(given):
            reason = f"chat_template_kwargs cannot set {min(reserved)}."
            raise RequestError(reason, "chat_template_kwargs")
        try:
            _check_size(chat.messages, chat.tools, given)
            messages = self._roles.arrange(Pairing(chat.messages).in_call_order(), bool(chat.tools))
            variables = {**self._effort.variables(chat.reasoning_effort), **given}
            try:
                return self._render(chat, messages, chat.tools, variables, escape)
            except (TypeError, jinja2.UndefinedError):
                if (tools := plain_schemas(chat.tools)) == chat.tools:
                    raise
                return self._render(chat, messages, tools, variables, escape)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and these are its inputs
            reason = f"The model's chat template refuses these messages: {error!s:.500}"
            raise RequestError(reason, "messages") from error

    def _render(
        self,
        chat: Chat,
        messages: list[Message],
        tools: list[Tool],
        variables: dict[str, Any],
        escape: bool,
    ) -> str:
        messages, tools = self.formats.adapt(messages, tools)
        parts: Any = [self._roles.without_leading_system(messages), tools, variables]
        messages, tools, variables = self._escaper.escape_all(parts) if escape else parts
        if chat.continue_final_message:
            variables = variables | {"continue_final_message": True}
        prompts = chat.add_generation_prompt and not chat.continue_final_message
        return self.formats.restore(self._apply(messages, tools, prompts, variables))

    def _probe_adapted(self, messages: list[Message], tools: list[Tool]) -> str:
        return self.probe(*self.formats.adapt(messages, tools), True)

    def _apply(
        self,
        messages: list[Message],
        tools: list[Tool],
        add_generation_prompt: bool,
        variables: dict[str, Any],
    ) -> str:
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        if not messages:
            raise ValueError("there are none")
        # The rest is what `apply_chat_template` does, but for its copy of every value.
        given = [_without_nulls(m) if None in m.values() else m for m in messages]
        speed_up(source := self._hf_tokenizer.get_chat_template(self._source, tools or None))
        texts, _ = render_jinja_template(
            [given],
            tools=tools or None,
            chat_template=source,
            add_generation_prompt=add_generation_prompt,
            **self._hf_tokenizer.special_tokens_map | variables,
        )
        return str(texts[0])

    def probe(
        self,
        messages: list[Message],
        tools: list[Tool],
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """Render a probe. Return "" if the template refuses it."""
        try:
            return self._apply(messages, tools, add_generation_prompt, variables)
        except Exception as error:
            if self._source and isinstance(error, jinja2.TemplateSyntaxError):
                raise SetupError(f"chat_template, line {error.lineno}: {error.message}") from None
            return ""


def _without_nulls(message: Message) -> Message:
    return {key: value for key, value in message.items() if value is not None}


def _check_size(messages: list[Message], tools: list[Tool], variables: Mapping[str, Any]) -> None:
    """Refuse too many JSON values, before parsing or writing them holds the GIL."""
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    texts = (text for call in calls if isinstance(text := call["function"]["arguments"], str))
    count = sum(map("".join(texts).count, ",[{"))
    level: list[Any] = [messages, tools, dict(variables)]
    while level and (count := count + sum(map(len, level))) <= MAX_JSON_VALUES:
        items = (part.values() if isinstance(part, dict) else part for part in level)
        level = [item for item in chain.from_iterable(items) if isinstance(item, _CONTAINERS)]
    if count > MAX_JSON_VALUES:
        reason = f"may hold {MAX_JSON_VALUES} JSON values at most, with those in calls' arguments"
        raise TooLongError(f"messages, tools and chat_template_kwargs {reason}.", "messages")
