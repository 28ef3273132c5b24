"""A request to /v1/messages or its count_tokens, and its translation into a prompt."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from replica.errors import ContextLengthError, RequestError
from replica.input_processor import check_options
from replica.text.messages import Chat
from replica.text.pieces import TokenLimit
from replica.text.template.effort import AUTO
from serve_app.api.bodies import Int, SamplingBody, Texts
from serve_app.api.cache_hints import CacheMark
from serve_app.api.messages.blocks import CACHE_SECONDS, refusal
from serve_app.api.messages.conversation import Content, Conversation, Effort, Turn
from serve_app.api.messages.tools import Toolbox, ToolChoice
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.http import limits
from serve_app.http.errors import ApiError

# Ignoring one of these would give a wrong answer that looks right.
_UNSUPPORTED = {
    "response_format": ": use output_config.format",
    "compaction": ": the client must summarize the conversation",
    **dict.fromkeys(("echo", "logprobs", "top_logprobs", "return_token_ids"), ""),
}
_RENAMED = {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"}
_CHAT_FIELD = re.compile(
    r"\bmessages\[(?P<message>\d+)\]|\btools\[(?P<tool>\d+)\]\.function"
    r"|\b(response_format|reasoning_effort)\b|^stop\b"
)
_EXACT_OVERFLOW = 4  # an overflow of up to this many contexts is counted to the token


class Thinking(BaseModel, strict=True):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    display: str | None = None


class OutputFormat(BaseModel, strict=True):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Effort):
    format: OutputFormat | None = None


class CacheControl(BaseModel, strict=True):
    ttl: Literal["5m", "1h"] | None = None


class CountTokensBody(SamplingBody):
    """A message's body, in which `max_tokens` may be left out."""

    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    system: Content = None
    tools: list[dict[str, Any]] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    stop_sequences: Texts = Field([])
    cache_control: CacheControl | None = None
    context_management: dict[str, Any] | None = None  # accepted: the prompt stays whole
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def parse(cls, content: dict[str, Any]) -> Self:
        thread = content.get("thread")
        if isinstance(thread, dict) and thread.get("type") == "continue":
            reason = "The thread is not stored by this server: send the whole conversation."
            error = ApiError(400, reason, param="thread")
            # On this code, the `anthropic` client's threads and tool runner do so by themselves.
            error.anthropic_body["error"]["details"] = {"error_code": "thread_not_found"}
            raise error
        return super().parse(content)

    def render(self, renderer: Renderer) -> list[RenderedPrompt]:
        with self._translated() as (chat, marks, sources):
            options = self._options()
            options["stop"] = [*self.stop_sequences, *(options["stop"] or ())]
            check_options(options)
            try:
                prompt = renderer.chat(chat, options, marks)
            except ContextLengthError as error:
                tokens = max(error.tokens, self._count_overflow(renderer, chat))
                raise ContextLengthError(error.message, "messages", tokens, error.limit) from None
        origin: Any = prompt.origin  # so that a miss names a message by its index in this request
        return [replace(prompt, origin=replace(origin, kept=sources))]

    def count(self, renderer: Renderer) -> int:
        """The tokens of its prompt, which need not fit the context."""
        limit = TokenLimit(limits.REPLY_ENTRIES, "messages", "The limit of count_tokens")
        with self._translated() as (chat, _, _):
            if chat.messages[-1].get("tool_calls"):  # their results are yet to come
                chat = replace(chat, continue_final_message=False)
            return len(renderer.encode(chat, limit, self.cache_salt))

    def _count_overflow(self, renderer: Renderer, chat: Chat) -> int:
        """Rendering stops at a lower bound, but a client may drop only as much as it is over."""
        limit = TokenLimit(_EXACT_OVERFLOW * renderer.spec.max_length, "messages")
        try:
            return len(renderer.encode(chat, limit, self.cache_salt))
        except ContextLengthError as far_over:
            return far_over.tokens

    @contextmanager
    def _translated(self) -> Iterator[tuple[Chat, list[CacheMark], list[int | None]]]:
        """In the block, an error about the Chat gets this API's names for the fields."""
        self._refuse_unsupported()
        tools = Toolbox(self.tools)
        conversation = Conversation(self.system, self.messages, tools)
        marks = [CacheMark("tools", tools.cache_seconds)] if tools.cache_seconds else []
        marks += conversation.marks
        if self.cache_control:
            marks.append(CacheMark("all", CACHE_SECONDS[self.cache_control.ttl or "5m"]))
        chat = self._chat(conversation, tools)

        def rename(name: re.Match[str]) -> str:
            if name["message"] and int(name["message"]) < len(conversation.sources):
                source = conversation.sources[int(name["message"])]
                return "system" if source is None else f"messages[{source}]"
            if name["tool"] and int(name["tool"]) < len(chat.tools) + len(chat.loaded_tools):
                return tools.path(int(name["tool"]))
            form = "output_config.format" if self.output_config.format else "output_format"
            return (_RENAMED | {"response_format": form}).get(name[0], name[0])

        try:
            yield chat, marks, conversation.sources
        except ContextLengthError:
            raise
        except RequestError as error:
            param = error.param and _CHAT_FIELD.sub(rename, error.param)
            raise RequestError(_CHAT_FIELD.sub(rename, error.message), param) from None

    def _chat(self, conversation: Conversation, tools: Toolbox) -> Chat:
        choice = tools.choose(self.tool_choice)
        form = self.output_config.format or self.output_format
        schema = form and {"type": "json_schema", "json_schema": {"schema": form.json_schema}}
        return Chat(
            messages=conversation.messages,
            inner_marks=conversation.inner_marks,
            tools=tools.listed,
            loaded_tools=tools.loaded,
            tool_choice=choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema or None,
            reasoning_effort=self._effort(),
            chat_template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not conversation.is_prefilled,
            continue_final_message=conversation.is_prefilled,
        )

    def _effort(self) -> str | None:
        """The last that is given counts, and a system message may give one."""
        if self.thinking and self.thinking.type in ("disabled", "between_tools"):
            return "none"
        configs = self.output_config, *(turn.output_config for turn in self.messages)
        efforts = (config.effort for config in reversed(configs) if config and config.effort)
        return next(efforts, AUTO if self.thinking else None)

    def _refuse_unsupported(self) -> None:
        for name, hint in _UNSUPPORTED.items():
            if getattr(self, name, None):
                raise refusal(name, f"is not supported by /v1/messages{hint}")
        if getattr(self, "n", None) not in (None, 1):
            raise refusal("n", "must be 1: a message has one answer")


class MessagesBody(CountTokensBody):
    max_tokens: Int = Field(ge=0)


def count_tokens(renderer: Renderer, content: dict[str, Any]) -> dict[str, Any]:
    return {"input_tokens": CountTokensBody.parse(content).count(renderer)}
