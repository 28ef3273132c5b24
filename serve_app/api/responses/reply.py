"""A reply of /v1/responses, whole or as a stream of events."""

import time
import uuid
from itertools import count
from typing import Any

from replica.text.output_parser import Kind
from serve_app.api.formatter import named_event
from serve_app.api.json_pieces import Pieces, json_object
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.api.responses.output import Output
from serve_app.api.responses.request import ResponsesBody
from serve_app.api.responses.tools import echoed
from serve_app.client.events import ChoiceDelta, Finished, Progress
from serve_app.http.errors import ApiError


class ResponsesFormatter:
    def __init__(
        self, body: ResponsesBody, prompts: list[RenderedPrompt], renderer: Renderer
    ) -> None:
        self._stream, sampling = body.stream, prompts[0].request.sampling
        self._unsent: list[bytes] = []
        self._sequence_number = 0
        call_ids = (prompts[0].call_id(0, number) for number in count())
        packs_reasoning = "reasoning.encrypted_content" in body.include
        self._output = Output(body.toolset, call_ids, packs_reasoning, self._emit)
        self._response: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": renderer.name,
            "status": "in_progress",
            "output": self._output.items,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": body.text.model_dump(exclude_none=True)
            | {"format": body.text.format or {"type": "text"}},
            "tools": [echoed(tool) for tool in body.tools if not tool.is_hosted],
        } | body.model_dump(
            include={
                "instructions",
                "max_output_tokens",
                "metadata",
                "parallel_tool_calls",
                "tool_choice",
                "truncation",
            }
        )
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def reply(self, finished: Finished) -> Pieces:
        return json_object(self._final_response(finished))

    def _final_response(self, finished: Finished) -> dict[str, Any]:
        self._add_deltas(finished.deltas)
        if all(item["type"] == "reasoning" for item in self._output.items):
            self._output.add("content", "")
        finish_reason = finished.deltas[0].new.finish_reason
        status = "incomplete" if finish_reason == "length" else "completed"
        # A complete call would have ended the answer with `tool_calls`.
        broken_call = "call_id" in self._output.items[-1] and finish_reason == "stop"
        self._output.close("incomplete" if broken_call else status)
        usage = finished.usage
        return self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
            "cache": finished.cache,
        }

    def encode(self, event: Progress | Finished) -> list[bytes]:
        if isinstance(event, Finished):
            response = self._final_response(event)
            self._emit(response["status"], response=response)
        else:
            self._add_deltas(event.deltas)
        return self._take_unsent()

    def keep_alive(self) -> bytes:
        """An event that changes nothing. Codex's idle timer does not count SSE comments."""
        if not self._output.send_empty_delta():
            short: dict[str, Any] = {"instructions": None, "metadata": {}, "text": {}, "tools": []}
            self._emit("in_progress", response=self._response | short)
        return b"".join(self._take_unsent())

    def encode_error(self, error: ApiError) -> bytes:
        self._output.close("incomplete")
        reason = {"code": error.body["error"]["code"] or "server_error", "message": str(error)}
        self._emit("failed", response=self._response | {"status": "failed", "error": reason})
        return b"".join(self._take_unsent())

    def _take_unsent(self) -> list[bytes]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def _add_deltas(self, deltas: list[ChoiceDelta]) -> None:
        """Consecutive pieces of one kind go out as one event."""
        joined: list[tuple[Kind, list[str]]] = []
        for kind, text in (piece for delta in deltas for piece in delta.new.pieces):
            if kind == "call" or not joined or joined[-1][0] != kind:
                joined.append((kind, []))
            joined[-1][1].append(text)
        for kind, texts in joined:
            self._output.add(kind, "".join(texts))

    def _emit(self, stage: str, /, **fields: Any) -> None:
        if self._stream:
            content = {
                "type": f"response.{stage}",
                "sequence_number": self._sequence_number,
                **fields,
            }
            self._unsent.append(named_event(content))
            self._sequence_number += 1
