"""Request bodies. A null is the same as a field that is left out."""

import json
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import from_json

from replica.errors import RequestError
from replica.options import Options
from serve_app import limits
from serve_app.unsupported import refuse_unsupported


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"only text parts are supported, and this one's type is {kind!r:.40}")
        texts.append(part[kind])
    return "".join(texts)


Int = Annotated[int, BeforeValidator(_whole)]  # some clients write every number as a float


class Body(BaseModel, strict=True, extra="allow"):
    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            content = from_json(raw.decode(json.detect_encoding(raw)), allow_inf_nan=False)
        except ValueError as reason:
            if "recursion limit" in str(reason):
                raise limits.too_deep() from None
            raise RequestError(f"The body is not valid JSON: {reason}") from None
        if not isinstance(content, dict):
            raise RequestError("The body must be a JSON object.")
        limits.check_depth(content)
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


class ChatMessage(BaseModel, strict=True, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_text_of)] = None
    name: str | None = None
    tool_call_id: str | None = None


def template_messages(messages: list[ChatMessage]) -> list[dict[str, str]]:
    converted = []
    for index, message in enumerate(messages):
        for name in "tool_calls", "function_call", "audio":
            if (message.model_extra or {}).get(name):
                param = f"messages[{index}].{name}"
                raise RequestError(f"{param} is not supported by this server.", param)
        if message.content is None and message.role != "assistant":
            param = f"messages[{index}].content"
            raise RequestError(f"{param} is required.", param)
        role = "system" if message.role == "developer" else message.role
        named = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        converted.append({"role": role, "content": message.content or "", **named})
    return converted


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
    stop: Annotated[list[str] | None, BeforeValidator(_listed)] = None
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

    def _options(self, **particular: Any) -> Options:
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of other than n is not supported by this server.", "best_of")
        try:
            bias = {int(token): amount for token, amount in self.logit_bias.items()}
        except ValueError:
            raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        shared = {f.name for f in fields(Options)} & set(GenerationBody.model_fields)
        options = {name: getattr(self, name) for name in shared}
        options["logit_bias"] = bias
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return Options(**options | particular)


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_tokens: Int | None = Field(None, ge=1)
    max_completion_tokens: Int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Int = Field(0, ge=0, le=20)

    def options(self) -> Options:
        if self.echo:
            raise RequestError("echo is supported only by /v1/completions.", "echo")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._options(logprobs=self.top_logprobs if self.logprobs else None)


class CompletionBody(GenerationBody):
    prompt: Any = None
    prompt_embeds: Annotated[list[str], BeforeValidator(_listed)] = []
    max_tokens: Int | None = 16
    logprobs: Int | None = None
    add_special_tokens: bool = True

    def options(self) -> Options:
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


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=limits.MESSAGES)
    add_generation_prompt: bool = True


class DetokenizeBody(Body):
    tokens: list[int]
