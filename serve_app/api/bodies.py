"""Request bodies. A null is the same as a field that is left out."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, WithJsonSchema
from pydantic_core import from_json

from replica.errors import RequestError
from replica.input_processor import check_options
from replica.protocol.sampling_params import SamplingParams
from replica.text.chat import Chat
from serve_app.api.unsupported import refuse_unsupported
from serve_app.http import limits


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def text_parts(*kinds: str) -> BeforeValidator:
    """Joins a list of parts of these types, and of refusals."""

    def text_of(part: Any) -> str:
        kind = part.get("type") if isinstance(part, dict) else None
        text = part.get("text" if kind in kinds else kind) if kind in (*kinds, "refusal") else None
        if not isinstance(text, str):
            raise ValueError(f"only text parts are supported, and this one's type is {kind!r:.40}")
        return text

    def joined(content: Any) -> Any:
        return "".join(map(text_of, content)) if isinstance(content, list) else content

    return BeforeValidator(joined, json_schema_input_type=str | list[dict[str, Any]])


Int = Annotated[int, BeforeValidator(_whole)]  # some clients write every number as a float


_Prompt = str | list[int]
Text = Annotated[str, text_parts("text")]
Texts = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]


def read_json(raw: bytes) -> dict[str, Any]:
    try:
        content = from_json(raw.decode(json.detect_encoding(raw)), allow_inf_nan=False)
    except ValueError as reason:
        if "recursion limit" in str(reason):
            raise limits.too_deep() from None
        raise RequestError(f"The body is not valid JSON: {reason}") from None
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.")
    limits.check_depth(content)
    return content


class Body(BaseModel, strict=True, extra="allow"):
    model: str | None = None

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        try:
            body = cls.model_validate({k: v for k, v in content.items() if v is not None})
        except ValidationError as invalid:
            error = invalid.errors()[0]
            path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])[1:]
            raise RequestError(
                f"{path}: {error['msg'].removeprefix('Value error, ')}", path
            ) from None
        refuse_unsupported(body.model_extra or {})
        return body


class CalledFunction(BaseModel, strict=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(BaseModel, strict=True):
    id: str = ""
    type: Literal["function"] | None = None
    function: CalledFunction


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
            more["tool_calls"] = [
                {"id": call.id, "function": {"name": f.name, "arguments": f.arguments or "{}"}}
                for call in self.tool_calls
                if (f := call.function)
            ]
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

    def chat(self, messages: list[ChatMessage]) -> Chat:
        return Chat(
            messages=[message.for_template(index) for index, message in enumerate(messages)],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    echo: bool = False
    best_of: Int | None = None
    n: Int | None = None
    max_tokens: Int | None = None
    max_completion_tokens: Int | None = None
    min_tokens: Int | None = None
    stop: Texts | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    seed: Int | None = None
    temperature: float | None = None
    top_k: Int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    cache_salt: str | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None

    def _options(self, **particular: Any) -> dict[str, Any]:
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of other than n is not supported by this server.", "best_of")
        try:
            bias = {int(token): amount for token, amount in self.logit_bias.items()}
        except ValueError:
            raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        shared = {*SamplingParams._fields, "cache_salt"} & set(GenerationBody.model_fields)
        options = {name: getattr(self, name) for name in shared}
        options["logit_bias"] = bias
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        check_options(options | particular)
        return options | particular


class ChatBody(GenerationBody, ChatFields):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: Int | None = Field(None, ge=1)
    max_completion_tokens: Int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Int = Field(0, ge=0, le=20)

    def options(self) -> dict[str, Any]:
        if self.echo:
            raise RequestError("echo is supported only by /v1/completions.", "echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._options(logprobs=self.top_logprobs if self.logprobs else None)


class CompletionBody(GenerationBody):
    prompt: Annotated[Any, WithJsonSchema(TypeAdapter(_Prompt | list[_Prompt]).json_schema())] = (
        None
    )
    prompt_embeds: Texts = []
    max_tokens: Int | None = 16
    logprobs: Int | None = None
    add_special_tokens: bool = True
    response_format: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        if self.echo and self.prompt_embeds:
            raise RequestError("echo needs tokens, and prompt_embeds has none.", "echo")
        prompt_logprobs = self.logprobs if self.echo else None
        return self._options(logprobs=self.logprobs, prompt_logprobs=prompt_logprobs)

    def prompts(self) -> list[str | list[int]]:
        def is_prompt(value: Any) -> bool:
            is_ids = isinstance(value, list) and all(type(token) is int for token in value)
            return is_ids or isinstance(value, str)

        if self.prompt_embeds and self.prompt in (None, "", []):
            return []
        if self.prompt is None:
            raise RequestError("prompt or prompt_embeds is required.", "prompt")
        if is_prompt(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and all(map(is_prompt, self.prompt)):
            return self.prompt
        raise RequestError("prompt must be a text, token ids, or a list of either.", "prompt")


class TokenizeBody(Body, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=limits.MESSAGES)
    add_generation_prompt: bool = True


class DetokenizeBody(Body):
    tokens: list[int]
