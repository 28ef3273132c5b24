"""A request to /v1/chat/completions, and its translation into a prompt."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, WithJsonSchema

from replica.errors import RequestError
from replica.input_processor import check_options
from replica.text.chat import Chat
from serve_app.api.bodies import Int, SamplingBody, text_parts
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.http import limits

Text = Annotated[str, text_parts("text")]


class CalledFunction(BaseModel, strict=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(BaseModel, strict=True):
    id: str = ""
    type: Literal["function"] | None = None
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments or "{}"}
        return {"id": self.id, "function": function}


class ChatMessage(BaseModel, strict=True, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: Text | None = None

    def for_template(self, index: int) -> dict[str, Any]:
        def refusal(name: str, reason: str) -> RequestError:
            return RequestError(f"messages[{index}].{name} {reason}.", f"messages[{index}].{name}")

        for name in "function_call", "audio":
            if (self.model_extra or {}).get(name):
                raise refusal(name, "is not supported by this server")
        if self.content is None and self.role != "assistant":
            raise refusal("content", "is required")
        if self.tool_calls and self.role != "assistant":
            raise refusal("tool_calls", "is only for the assistant")
        role = "system" if self.role == "developer" else self.role
        more = self.model_dump(
            include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
        )
        if self.tool_calls:
            more["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return {"role": role, "content": self.content or "", **more}


class Function(BaseModel, strict=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel, strict=True):
    type: Literal["function"]
    function: Function


class ChatFields(BaseModel, strict=True):
    """What a chat's prompt is made from, beside its messages."""

    tools: list[Tool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: Annotated[Any, WithJsonSchema({"type": ["string", "object"]})] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def to_chat(self, messages: list[ChatMessage]) -> Chat:
        return Chat(
            messages=[message.for_template(index) for index, message in enumerate(messages)],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class ChatBody(SamplingBody, ChatFields):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: Int | None = Field(None, ge=1)
    max_completion_tokens: Int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Int = Field(0, ge=0, le=20)

    def render(self, renderer: Renderer) -> list[RenderedPrompt]:
        if self.echo:
            raise RequestError("echo is supported only by /v1/completions.", "echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = self._options(logprobs=self.top_logprobs if self.logprobs else None)
        check_options(options)
        return [renderer.chat(self.to_chat(self.messages), options)]
