"""The way out of an API: from a request's events to JSON, or to server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import GeneratorType
from typing import Any, ClassVar, Protocol

from serve_app.api.bodies import SamplingBody
from serve_app.api.json_pieces import Pieces, encode, json_array, json_object
from serve_app.api.renderer import Renderer
from serve_app.client.events import ChoiceDelta, Finished, Progress, Usage
from serve_app.http.errors import ApiError


class Formatter(Protocol):
    """It serves one request. Bytes come in pieces, each of which is quick to make."""

    def reply(self, finished: Finished) -> Iterable[bytes]:
        """The body of a reply that is not streamed."""

    def encode(self, event: Progress | Finished) -> Iterable[bytes]:
        """An event's part of a stream, which may be nothing."""

    def keep_alive(self) -> bytes:
        """For a stream that has been silent for a while: what its clients count as activity."""

    def encode_error(self, error: ApiError) -> bytes:
        """The end of a stream that has failed after its status was sent."""


class ChoicesFormatter(ABC):
    """What the replies of chat and completions share: a list of choices, and usage."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: SamplingBody, renderer: Renderer) -> None:
        self._tokenizer, self._with_token_ids = renderer.tokenizer, body.return_token_ids
        self._with_usage = body.stream and body.stream_options.include_usage
        self._head: dict[str, Any] = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": renderer.name,
        }
        if self._with_usage:
            self._head["usage"] = None
        self._chunk_start = b'data: %b,"choices":[' % encode(self._head)[:-1]

    @abstractmethod
    def _choice_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        """For `json_object`."""

    def reply(self, finished: Finished) -> Pieces:
        choices, usage = json_array(map(self._choice, finished.deltas)), _usage(finished.usage)
        return json_object(
            self._head | {"choices": choices, "usage": usage, "cache": finished.cache}
        )

    def encode(self, event: Progress | Finished) -> Pieces:
        if isinstance(event, Progress):
            for delta in event.deltas:
                yield self._chunk_start
                yield from self._choice(delta)
                yield b"]}\n\n"
            return
        chunks = [self._head | {"choices": json_array([self._choice(d)])} for d in event.deltas]
        if self._with_usage:
            chunks.append(self._head | {"choices": [], "usage": _usage(event.usage)})
        chunks[-1]["cache"] = event.cache
        for chunk in chunks:
            yield b"data: "
            yield from json_object(chunk)
            yield b"\n\n"
        yield b"data: [DONE]\n\n"

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def encode_error(self, error: ApiError) -> bytes:
        return server_sent_event(error.body)

    def _choice(self, delta: ChoiceDelta) -> Pieces:
        fields = {"index": delta.choice_index, **self._choice_fields(delta)}
        if self._with_token_ids:
            fields["token_ids"] = delta.new.token_ids
        fields["finish_reason"] = delta.new.finish_reason
        if GeneratorType in map(type, fields.values()):
            yield from json_object(fields)
        else:
            yield encode(fields)


def _usage(usage: Usage) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens:
        fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return fields


def server_sent_event(content: dict[str, Any]) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


def named_event(content: dict[str, Any]) -> bytes:
    """A server-sent event that is named after its content's `type`."""
    return f"event: {content['type']}\n".encode() + server_sent_event(content)
