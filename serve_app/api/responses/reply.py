"""A reply of /v1/responses: its output items, and the events that build them in a stream."""

import time
import uuid
from itertools import count
from typing import Any, NamedTuple

from replica.text.output_parser import Kind
from serve_app.api.formatter import server_sent_event
from serve_app.api.json_pieces import Pieces, json_object
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.api.responses.request import ResponsesBody
from serve_app.client.events import ChoiceDelta, Finished, Progress
from serve_app.http.errors import ApiError


class _Names(NamedTuple):
    id_prefix: str
    text: str  # the type of the item's text, which also begins its events' names


_NAMES = {
    "message": _Names("msg", "output_text"),
    "reasoning": _Names("rs", "reasoning_text"),
    "function_call": _Names("fc", "function_call_arguments"),
}
_ITEM_OF = {
    "content": "message",
    "reasoning": "reasoning",
    "call": "function_call",
    "arguments": "function_call",
}


class ResponsesFormatter:
    def __init__(
        self, body: ResponsesBody, prompts: list[RenderedPrompt], renderer: Renderer
    ) -> None:
        self._stream, sampling = body.stream, prompts[0].request.sampling
        self._items: list[dict[str, Any]] = []  # all but the last are complete
        self._text: list[str] = []  # of the last item
        self._unsent: list[bytes] = []
        self._sequence_number = 0
        self._call_ids = (prompts[0].call_id(0, number) for number in count())
        self._response: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": renderer.spec.name,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": body.text.format or {"type": "text"}},
        } | body.model_dump(
            include={
                "instructions",
                "max_output_tokens",
                "metadata",
                "parallel_tool_calls",
                "tool_choice",
                "tools",
                "truncation",
            }
        )
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def reply(self, finished: Finished) -> Pieces:
        return json_object(self._final_response(finished))

    def _final_response(self, finished: Finished) -> dict[str, Any]:
        self._add_deltas(finished.deltas)
        if all(item["type"] == "reasoning" for item in self._items):
            self._add("content", "")
        finish_reason = finished.deltas[0].new.finish_reason
        status = "incomplete" if finish_reason == "length" else "completed"
        # A complete call would have ended the answer with `tool_calls`.
        broken_call = self._items[-1]["type"] == "function_call" and finish_reason == "stop"
        self._close_item("incomplete" if broken_call else status)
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
        self._emit("in_progress", response=self._response)
        return b"".join(self._take_unsent())

    def encode_error(self, error: ApiError) -> bytes:
        self._close_item("incomplete")
        reason = {"code": "server_error", "message": str(error)}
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
            self._add(kind, "".join(texts))

    def _add(self, kind: Kind, text: str) -> None:
        wanted = _ITEM_OF[kind]
        if kind == "call" or not self._items or self._items[-1]["type"] != wanted:
            self._close_item("completed")
            self._open_item(wanted, text)
        if text and kind != "call":
            self._text.append(text)
            self._emit_for_text("delta", delta=text)

    def _open_item(self, kind: str, name: str) -> None:
        item: dict[str, Any] = {
            "id": f"{_NAMES[kind].id_prefix}_{uuid.uuid4().hex}",
            "type": kind,
            "status": "in_progress",
        }
        if kind == "function_call":
            item |= {"call_id": next(self._call_ids), "name": name, "arguments": ""}
        elif kind == "message":
            item |= {"content": [], "role": "assistant"}
        else:
            item |= {"content": [], "summary": []}
        self._items.append(item)
        self._text = []
        self._emit("output_item.added", output_index=len(self._items) - 1, item=item)
        if kind != "function_call":
            self._emit("content_part.added", **self._position(), part=self._part())

    def _close_item(self, status: str) -> None:
        if not self._items:
            return
        item, text = self._items[-1], "".join(self._text)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_for_text("done", name=item["name"], arguments=text)
        else:
            item["content"] = [self._part()]
            self._emit_for_text("done", text=text)
            self._emit("content_part.done", **self._position(), part=self._part())
        item["status"] = status
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self) -> dict[str, Any]:
        kind = _NAMES[self._items[-1]["type"]].text
        more: dict[str, Any] = {"annotations": [], "logprobs": []} if kind == "output_text" else {}
        return {"type": kind, "text": "".join(self._text), **more}

    def _position(self) -> dict[str, Any]:
        item = self._items[-1]
        inner = {} if item["type"] == "function_call" else {"content_index": 0}
        return {"item_id": item["id"], "output_index": len(self._items) - 1, **inner}

    def _emit_for_text(self, stage: str, **fields: Any) -> None:
        kind = self._items[-1]["type"]
        more: dict[str, Any] = {"logprobs": []} if kind == "message" else {}
        self._emit(f"{_NAMES[kind].text}.{stage}", **self._position(), **fields, **more)

    def _emit(self, stage: str, /, **fields: Any) -> None:
        if self._stream:
            content = {
                "type": f"response.{stage}",
                "sequence_number": self._sequence_number,
                **fields,
            }
            self._unsent.append(f"event: response.{stage}\n".encode() + server_sent_event(content))
            self._sequence_number += 1
