"""A request to /v1/responses, and the chat that it stands for."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from replica.errors import RequestError
from serve_app.api.bodies import GenerationBody, Int
from serve_app.api.cache_hints import openai_marks
from serve_app.api.chat.request import ChatBody, Truncation
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.api.responses.conversation import Conversation
from serve_app.api.responses.items import Items, Reasoning, TextOptions
from serve_app.api.responses.tool_choice import chat_choice
from serve_app.api.responses.tools import ResponsesTool, count_tools
from serve_app.api.responses.toolset import Toolset
from serve_app.http import limits

_RENAMED = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
# A message's index is dropped, since it is not that of the item that the message came from.
_CHAT_NAME = re.compile(rf"\b(messages\[\d+\](?:\.\w+)*|(?:{'|'.join(_RENAMED)})\b)")
_ONLY_FOR_CHAT = (
    "n",
    "messages",
    "response_format",
    "logprobs",
    "max_tokens",
    "max_completion_tokens",
)


def _limit_tools(given: Any) -> Any:
    """Count them before they are validated, which holds the GIL."""
    if count_tools(given) > limits.TOOLS:
        raise ValueError(f"there may be {limits.TOOLS} tools at most, with those in namespaces")
    return given


class ResponsesBody(GenerationBody):
    """Fields that it does not declare, such as `seed` and `cache_salt`, go on to the chat."""

    input: Items
    truncation: Truncation = "disabled"
    instructions: str | None = None
    tools: Annotated[list[ResponsesTool], BeforeValidator(_limit_tools)] = Field(
        [], max_length=limits.TOOLS, fail_fast=True
    )
    tool_choice: Annotated[Any, WithJsonSchema({"type": ["string", "object"]})] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Int | None = Field(None, ge=1)
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, str] = Field({}, fail_fast=True)
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @cached_property
    def toolset(self) -> Toolset:
        """Once the body is rendered, it also has the tools that `input` adds."""
        return Toolset(self.tools)

    def render(self, renderer: Renderer) -> list[RenderedPrompt]:
        self._refuse_unsupported()
        conversation = Conversation(self.instructions, self.input, tools := self.toolset)
        fields = self._as_chat(conversation)
        try:
            body = ChatBody.parse(fields)
            chat = replace(
                body.to_chat(body.messages, body.truncation),
                messages=conversation.messages,
                tools=list(tools.listed.values()),
                loaded_tools=list(tools.loaded.values()),
                input_grammars=tools.grammars,
            )
            return [renderer.chat(chat, body.options(), openai_marks(self.model_extra or {}))]
        except RequestError as error:
            _rename_fields(error)
            raise

    def _refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        refused = {name: extra.get(name) for name in (*_ONLY_FOR_CHAT, "prompt", "top_logprobs")}
        refused["include"] = "message.output_text.logprobs" in self.include
        for name in filter(refused.get, refused):
            raise RequestError(f"/v1/responses does not support this value of {name}.", name)

    def _as_chat(self, conversation: Conversation) -> dict[str, Any]:
        """A chat's body, but for its tools and all messages but one, which are already checked."""
        extra = self.model_extra or {}
        form = conversation.updates.get("response_format", self.text.format)
        if form and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": form}
        effort = self.reasoning.effort or extra.get("reasoning_effort")
        return extra | {
            "messages": conversation.messages[:1],
            "truncation": self.truncation,
            "tool_choice": chat_choice(self.tool_choice, self.toolset),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form,
            "reasoning_effort": conversation.updates.get("reasoning_effort", effort),
            "max_tokens": self.max_output_tokens,
            "max_completion_tokens": None,
            "chat_template_kwargs": self.chat_template_kwargs,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "stream_options": None,
        }


def _rename_fields(error: RequestError) -> None:
    """Give an error from the chat path this API's names. Its class, and so its code, stays."""

    def rename(text: str) -> str:
        return _CHAT_NAME.sub(lambda name: _RENAMED[name[0].partition("[")[0]], text)

    error.message, error.param = rename(error.message), error.param and rename(error.param)
