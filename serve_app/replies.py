"""Sends a job's answers as one JSON object, or as server-sent events."""

import time
import uuid
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.types import Send

from replica.text.answer import Answer, Choice
from serve_app.errors import as_api_error
from serve_app.job import Job
from serve_app.schemas import GenerationBody


class Format(Protocol):
    """What differs between the chat and completions endpoints."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def choice(self, prompt: int, part: Choice, first: bool) -> dict[str, Any]:
        """The fields for a part of a choice that answers the `prompt`th prompt."""


@dataclass
class _Cursor:
    """How much of one choice has been sent."""

    prompt: int
    choice: Choice
    characters: int = 0
    tokens: int = 0
    ended: bool = False

    def advance(self) -> Choice | None:
        whole, start = self.choice, self.tokens
        if self.ended or (len(whole.token_ids) == start and not whole.finish_reason):
            return None
        lists: Any = (
            items[start:] for items in (whole.token_ids, whole.logprobs, whole.text_offsets)
        )
        part = Choice(whole.text[self.characters :], *lists)
        part.finish_reason, self.ended = whole.finish_reason, bool(whole.finish_reason)
        self.characters, self.tokens = len(whole.text), len(whole.token_ids)
        return part


class Reply:
    def __init__(
        self, answers: list[Answer], body: GenerationBody, form: Format, model: str
    ) -> None:
        self.answers, self._body, self._form = answers, body, form
        self._head = {
            "id": f"{form.id_prefix}-{uuid.uuid4().hex}",
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._cursors = [
            _Cursor(prompt, choice) for prompt, a in enumerate(answers) for choice in a.choices
        ]

    async def send(self, job: Job, send: Send) -> None:
        if self._body.stream:
            kind = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
            await _send_headers(job, send, kind)
            body = await self._stream(job, send)
        else:
            await job.until(lambda: job.finished)
            body = to_json(self._head | {"choices": self._new_parts(), "usage": self._usage()})
            kind = {"content-type": "application/json", "content-length": str(len(body))}
            await _send_headers(job, send, kind)
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, job: Job, send: Send) -> bytes:
        """Send events as they come, and return the last ones."""
        with_usage = self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if with_usage else {})
        while True:
            events = b"".join(_event(head | {"choices": [part]}) for part in self._new_parts())
            if job.finished:
                break
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
            try:
                await job.changed()
            except Exception as error:  # the status line has gone, so the error is an event
                return _event(as_api_error(error).body)
        if with_usage:
            events += _event(head | {"choices": [], "usage": self._usage()})
        return events + b"data: [DONE]\n\n"

    def _new_parts(self) -> list[dict[str, Any]]:
        parts = []
        for index, cursor in enumerate(self._cursors):
            first = cursor.tokens == 0
            if part := cursor.advance():
                fields = self._form.choice(cursor.prompt, part, first)
                if self._body.return_token_ids:
                    fields["token_ids"] = part.token_ids
                parts.append({"index": index, **fields, "finish_reason": part.finish_reason})
        return parts

    def _usage(self) -> dict[str, Any]:
        prompt = sum(len(answer.request.prompt) for answer in self.answers)
        completion = sum(answer.tokens for answer in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(a.cached_tokens for a in self.answers)},
        }


async def _send_headers(job: Job, send: Send, headers: dict[str, str]) -> None:
    replicas = ", ".join(dict.fromkeys(name for _, name in sorted(job.replicas.items())))
    pairs = (headers | {"x-warmroute-replica": replicas}).items()
    raw = [(name.encode(), value.encode()) for name, value in pairs]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


def _event(content: dict[str, Any]) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"
