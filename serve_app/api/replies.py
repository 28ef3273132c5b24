"""Sends a job's answers as one JSON object, or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.types import Send

from replica.text.output_processor import Choice, OutputProcessor
from serve_app.api.bodies import GenerationBody
from serve_app.client.request_state import RequestState
from serve_app.http.errors import ApiError, as_api_error
from serve_app.observability.misses.origins import Origin
from serve_app.observability.misses.reasons import MissReason


class Reply(ABC):
    def __init__(self, answers: list[OutputProcessor], origins: list[Origin], stream: bool) -> None:
        self.answers, self.origins, self._stream = answers, origins, stream

    @abstractmethod
    def whole(self, cache: MissReason) -> dict[str, Any]: ...

    @abstractmethod
    def new_events(self) -> bytes: ...

    @abstractmethod
    def last_events(self, cache: MissReason) -> bytes: ...

    @abstractmethod
    def failure_events(self, error: ApiError) -> bytes: ...

    async def send(self, job: RequestState, send: Send) -> None:
        if self._stream:
            kind = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
            await _send_headers(job, send, kind)
            body = await self._send_events(job, send)
        else:
            await job.until(lambda: job.finished)
            body = to_json(self.whole(await job.verdict()))
            kind = {"content-type": "application/json", "content-length": str(len(body))}
            await _send_headers(job, send, kind)
        await send({"type": "http.response.body", "body": body})

    async def _send_events(self, job: RequestState, send: Send) -> bytes:
        """Send events as they come, and return the last ones."""
        while not job.finished:
            if events := self.new_events():
                await send({"type": "http.response.body", "body": events, "more_body": True})
            try:
                await job.changed()
            except Exception as error:  # the status line has gone, so the error is an event
                return self.failure_events(as_api_error(error))
        return self.last_events(await job.verdict())


class Format(Protocol):
    """What differs between the chat and completions endpoints."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def choice(self, place: "Cursor", part: Choice, first: bool) -> dict[str, Any]:
        """The fields for a part of a choice."""


@dataclass
class Cursor:
    """How much of one choice has been sent."""

    prompt: int
    choice: Choice
    pieces: int = 0
    tokens: int = 0
    calls: int = 0
    ended: bool = False

    def advance(self) -> Choice | None:
        whole, start = self.choice, self.tokens
        if self.ended or (len(whole.token_ids) == start and not whole.finish_reason):
            return None
        lists: Any = (
            items[start:] for items in (whole.token_ids, whole.logprobs, whole.text_offsets)
        )
        part = Choice(whole.pieces[self.pieces :], *lists)
        part.finish_reason, self.ended = whole.finish_reason, bool(whole.finish_reason)
        self.pieces, self.tokens = len(whole.pieces), len(whole.token_ids)
        return part


class ChoicesReply(Reply):
    def __init__(
        self,
        answers: list[OutputProcessor],
        origins: list[Origin],
        body: GenerationBody,
        form: Format,
        model: str,
    ) -> None:
        super().__init__(answers, origins, body.stream)
        self._body, self._form = body, form
        self._with_usage = body.stream and body.stream_options.include_usage
        self._head: dict[str, Any] = {
            "id": f"{form.id_prefix}-{uuid.uuid4().hex}",
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if self._with_usage else {})
        self._cursors = [
            Cursor(prompt, choice) for prompt, a in enumerate(answers) for choice in a.choices
        ]

    def whole(self, cache: MissReason) -> dict[str, Any]:
        return self._head | {"choices": self._new_parts(), "usage": self._usage(), "cache": cache}

    def new_events(self) -> bytes:
        return b"".join(event(self._head | {"choices": [part]}) for part in self._new_parts())

    def last_events(self, cache: MissReason) -> bytes:
        chunks = [self._head | {"choices": [part]} for part in self._new_parts()]
        if self._with_usage:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        chunks[-1]["cache"] = cache
        return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"

    def failure_events(self, error: ApiError) -> bytes:
        return event(error.body)

    def _new_parts(self) -> list[dict[str, Any]]:
        parts = []
        for index, cursor in enumerate(self._cursors):
            first = cursor.tokens == 0
            if part := cursor.advance():
                fields = self._form.choice(cursor, part, first)
                if self._body.return_token_ids:
                    fields["token_ids"] = part.token_ids
                parts.append({"index": index, **fields, "finish_reason": part.finish_reason})
        return parts

    def _usage(self) -> dict[str, Any]:
        prompt = sum(len(answer.request.prompt) for answer in self.answers)
        completion = sum(answer.tokens for answer in self.answers)
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(a.cached_tokens for a in self.answers)},
        }
        if reasoning := sum(answer.reasoning_tokens for answer in self.answers):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage


async def _send_headers(job: RequestState, send: Send, headers: dict[str, str]) -> None:
    replicas = ", ".join(dict.fromkeys(name for _, name in sorted(job.replicas.items())))
    pairs = (headers | {"x-warmroute-replica": replicas}).items()
    raw = [(name.encode(), value.encode()) for name, value in pairs]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


def event(content: dict[str, Any]) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
