"""A request to /v1/chat/completions, and its translation into a prompt."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from replica.errors import RequestError
from replica.input_processor import check_options
from replica.text.messages import Chat
from serve_app.api.bodies import Int, SamplingBody, placeholder, text_parts
from serve_app.api.cache_hints import openai_marks
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.http import limits

Text = Annotated[str, text_parts("text")]
_Unlisted = SkipJsonSchema[Any]


def _as_mode(value: Any) -> Any:
    return ("auto" if value else "disabled") if isinstance(value, bool) else value


Truncation = Annotated[Literal["auto", "disabled"], BeforeValidator(_as_mode)]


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


class ChatMessage(BaseModel, strict=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    reasoning_content: Text | None = None
    reasoning: _Unlisted = None  # vLLM's name for reasoning_content
    refusal: _Unlisted = None
    function_call: _Unlisted = None
    audio: _Unlisted = None

    def for_template(self, index: int) -> dict[str, Any]:
        role, content, calls = self.role, self.content, self.tool_calls
        if self.function_call or self.audio:
            name = "function_call" if self.function_call else "audio"
            raise _refusal(index, name, "is not supported by this server")
        if content is None and role != "assistant":
            raise _refusal(index, "content", "is required")
        if calls and role != "assistant":
            raise _refusal(index, "tool_calls", "is only for the assistant")
        message: dict[str, Any] = {
            "role": "system" if role == "developer" else role,
            "content": content or "",
        }
        for name in "name", "tool_call_id", "reasoning_content":
            if (value := getattr(self, name)) is not None:
                message[name] = value
        if calls:
            message["tool_calls"] = [*map(ToolCall.for_template, calls)]
        if role == "assistant" and isinstance(self.reasoning, str):
            message["reasoning_content"] = self.reasoning_content or self.reasoning
        if role == "assistant" and isinstance(self.refusal, str):
            message["content"] = content or self.refusal
        return message


def _refusal(index: int, name: str, reason: str) -> RequestError:
    return RequestError(f"messages[{index}].{name} {reason}.", f"messages[{index}].{name}")


def _limit_calls(messages: Any) -> Any:
    """Count the calls before they are validated, which holds the GIL."""
    if isinstance(messages, list) and len(messages) <= limits.MESSAGES:
        calls = (message.get("tool_calls") for message in messages if isinstance(message, dict))
        if sum(len(listed) for listed in calls if isinstance(listed, list)) > limits.MESSAGES:
            raise ValueError(f"there may be {limits.MESSAGES} tool calls at most")
    return messages


def _note_media(messages: Any) -> Any:
    """Put notes in the place of the images in tools' results.

    A `tool` message may hold only text, so agents put them in a user's message right after it.
    """
    if not isinstance(messages, list) or len(messages) > limits.MESSAGES:
        return messages
    noted = []
    previous: Any = None
    for message in messages:
        role = message.get("role") if isinstance(message, dict) else None
        from_tool = role == "tool" or (role == "user" and previous == "tool")
        if from_tool and isinstance(parts := message.get("content"), list):
            message = message | {"content": [*map(_noted, parts)]}
        noted.append(message)
        previous = role
    return noted


def _noted(part: Any) -> Any:
    note = placeholder(part.get("type")) if isinstance(part, dict) else None
    return {"type": "text", "text": f"\n{note}\n"} if note else part


Messages = Annotated[
    list[ChatMessage],
    Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True),
    BeforeValidator(_note_media),
    BeforeValidator(_limit_calls),
]


class Function(BaseModel, strict=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_template(self) -> dict[str, Any]:
        """Unlike `model_dump`, this does not copy the schema, which would hold the GIL."""
        values = {name: getattr(self, name) for name in Function.model_fields}
        return {"type": "function", "function": {k: v for k, v in values.items() if v is not None}}


class Tool(BaseModel, strict=True):
    type: Literal["function"]
    function: Function


class ChatFields(BaseModel, strict=True):
    """What a chat's prompt is made from, beside its messages."""

    tools: list[Tool] = Field([], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: Annotated[Any, WithJsonSchema({"type": ["string", "object"]})] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = Field(None, max_length=32)
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_chat(self, messages: list[ChatMessage], truncation: str = "disabled") -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            reason = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(reason, "continue_final_message")
        return Chat(
            messages=[message.for_template(index) for index, message in enumerate(messages)],
            tools=[tool.function.for_template() for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            truncation=truncation,
        )


class ChatBody(SamplingBody, ChatFields):
    messages: Messages
    truncation: Truncation = "disabled"
    max_tokens: Int | None = Field(None, ge=1)
    max_completion_tokens: Int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Int = Field(0, ge=0, le=20)

    def render(self, renderer: Renderer) -> list[RenderedPrompt]:
        marks = openai_marks(self.model_extra or {})
        return [renderer.chat(self.to_chat(self.messages, self.truncation), self.options(), marks)]

    def options(self) -> dict[str, Any]:
        """The checked options for `Renderer.chat`."""
        if self.echo:
            raise RequestError("echo is supported only by /v1/completions.", "echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        options = self._options(logprobs=self.top_logprobs if self.logprobs else None)
        check_options(options)
        return options
