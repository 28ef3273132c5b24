"""What the APIs' request bodies share. A null is the same as a field that is left out."""

import json
from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, Self, get_type_hints

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, create_model
from pydantic_core import from_json

from replica.errors import RequestError, check_count
from replica.protocol.sampling_params import SamplingParams
from replica.structured_output.response_format import lift_schema
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.api.unsupported import refuse_unsupported
from serve_app.http import limits

# The types of content parts that are not text, in the words of all the APIs.
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "Image"),
    **dict.fromkeys(("document", "file", "input_file"), "File"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "Audio"),
    **dict.fromkeys(("video", "video_url"), "Video"),
}


def _as_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def placeholder(kind: Any) -> str | None:
    """The note that stands in a tool's result for a part of this type, if it is not text."""
    noun = _MEDIA.get(kind) if isinstance(kind, str) else None
    return noun and f"[{noun} left out: this model reads only text]"


def text_parts(*kinds: str, placeholders: bool = False) -> BeforeValidator:
    """A validator that joins a list of content parts into a text: these types, and refusals.

    `placeholders` is for a tool's result, where refusing an image would end an agent's session.
    """

    def text_of(part: Any) -> str:
        kind = part.get("type") if isinstance(part, dict) else None
        if placeholders and (note := placeholder(kind)):
            return f"\n{note}\n"
        text = part.get("text" if kind in kinds else kind) if kind in (*kinds, "refusal") else None
        if not isinstance(text, str):
            raise ValueError(f"only text parts are supported, and this one's type is {kind!r:.40}")
        return text

    def joined(content: Any) -> Any:
        return "".join(map(text_of, content)) if isinstance(content, list) else content

    return BeforeValidator(joined, json_schema_input_type=str | list[dict[str, Any]])


Int = Annotated[int, BeforeValidator(_as_int)]  # some clients write every number as a float
# Without Field, a list of millions of wrong items would make an error for each.
Texts = Annotated[
    list[str],
    Field(fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]


def read_json(raw: bytes) -> dict[str, Any]:
    try:
        text = raw.decode(json.detect_encoding(raw)).encode()
        limits.check_structure(text)
        content = from_json(text, allow_inf_nan=False, cache_strings="keys")
    except RequestError:
        raise
    except ValueError as reason:
        raise RequestError(f"The body is not valid JSON: {reason}") from None
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.")
    if len(content) > limits.FIELDS:
        raise RequestError(f"The body may have {limits.FIELDS} fields at most.")
    return content


class Body(BaseModel, strict=True, extra="allow"):
    model: str | None = None

    @classmethod
    def parse(cls, content: dict[str, Any]) -> Self:
        """Refuse a body that is invalid or unsupported."""
        if "response_format" in cls.model_fields:
            content = lift_schema(content)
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


class GenerationBody(Body):
    stream: bool = False
    priority: Annotated[Any, BeforeValidator(_as_int, json_schema_input_type=int)] = 0

    def checked_priority(self, has_tenants: bool) -> int:
        """With no tenants another value is ignored, which released clients may rely on."""
        if type(self.priority) is int and abs(self.priority) < 2**63:
            return self.priority
        if has_tenants:
            raise RequestError(
                "priority must be a whole number. The lowest goes first.", "priority"
            )
        return 0

    @abstractmethod
    def render(self, renderer: Renderer) -> list[RenderedPrompt]:
        """Translate this body into requests for engines, one for each prompt."""


# How JSON writes the types of SamplingParams, where that differs.
_JSON_TYPES: dict[Any, Any] = {
    int: Int,
    int | None: Int,
    tuple[str, ...]: Texts,
    tuple[int, ...]: Annotated[list[int], Field(fail_fast=True)],
    bytes: Annotated[dict[str, float], Field(fail_fast=True)],  # logit_bias
}
_SAMPLING_FIELDS: dict[str, Any] = {
    name: (_JSON_TYPES.get(kind, kind) | None, None)
    for name, kind in get_type_hints(SamplingParams).items()
    if name not in ("logprobs", "prompt_logprobs", "grammar")  # each API has its own way to ask
}
if TYPE_CHECKING:
    _SamplingFields = GenerationBody
else:
    _SamplingFields = create_model("SamplingFields", __base__=GenerationBody, **_SAMPLING_FIELDS)


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class SamplingBody(_SamplingFields):
    """What chat and completions share: the fields of SamplingParams, and these."""

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    echo: bool = False
    best_of: Int | None = None
    max_completion_tokens: Int | None = None
    cache_salt: str | None = None

    def _options(self, **logprobs: int | None) -> dict[str, Any]:
        """The options for `make_request`. Callers check them before anything is tokenized."""
        options = {name: getattr(self, name) for name in (*_SAMPLING_FIELDS, "cache_salt")}
        if self.best_of not in (None, options["n"] or 1):
            raise RequestError("best_of other than n is not supported by this server.", "best_of")
        bias = options["logit_bias"] or {}
        check_count("logit_bias", len(bias), limits.BIASES, "entries")
        try:
            options["logit_bias"] = {int(token): amount for token, amount in bias.items()}
        except ValueError:
            raise RequestError("The keys of logit_bias must be token ids.", "logit_bias") from None
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options | logprobs
