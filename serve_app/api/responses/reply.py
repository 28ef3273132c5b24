"""An answer as a response's items, and the events that build them."""

import time
import uuid
from typing import Any

from replica.text.output_parser import Kind
from replica.text.output_processor import OutputProcessor
from serve_app.api.replies import Reply, call_id, event
from serve_app.api.responses.body import ResponsesBody
from serve_app.http.errors import ApiError
from serve_app.observability.misses.origins import Origin
from serve_app.observability.misses.reasons import MissReason

# For each type of item: the start of its id, and of its events' names.
_NAMES = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
}
_ITEM_OF = {
    "content": "message",
    "reasoning": "reasoning",
    "call": "function_call",
    "arguments": "function_call",
}


class ResponsesReply(Reply):
    def __init__(
        self, answer: OutputProcessor, origin: Origin, body: ResponsesBody, model: str
    ) -> None:
        super().__init__([answer], [origin], body.stream)
        self._answer, self._choice = answer, answer.choices[0]
        self._items: list[dict[str, Any]] = []  # all but the last are whole
        self._text, self._events = list[str](), list[bytes]()  # of the last item; not yet sent
        self._pieces = self._sequence = 0
        self._response: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": answer.request.sampling.temperature,
            "top_p": answer.request.sampling.top_p,
            "text": {"format": body.text.format or {"type": "text"}},
        } | body.model_dump(
            include={
                "instructions",
                "max_output_tokens",
                "metadata",
                "parallel_tool_calls",
                "tool_choice",
                "tools",
            }
        )
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def whole(self, cache: MissReason) -> dict[str, Any]:
        self._read_pieces()
        if not any(item["type"] != "reasoning" for item in self._items):
            self._add("content", "")
        cut = self._choice.finish_reason == "length"
        status = "incomplete" if cut else "completed"
        calling = self._items[-1]["type"] == "function_call"
        self._close_item(
            "incomplete" if calling and self._choice.finish_reason == "stop" else status
        )
        answer, prompt = self._answer, len(self._answer.request.prompt)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": prompt + answer.tokens,
        }
        details = {"reason": "max_output_tokens"} if cut else None
        ending = {"status": status, "incomplete_details": details, "usage": usage, "cache": cache}
        return self._response | ending

    def new_events(self) -> bytes:
        self._read_pieces()
        events, self._events = self._events, []
        return b"".join(events)

    def last_events(self, cache: MissReason) -> bytes:
        response = self.whole(cache)
        self._emit(response["status"], response=response)
        return self.new_events()

    def failure_events(self, error: ApiError) -> bytes:
        self._read_pieces()
        self._close_item("incomplete")
        reason = {"code": "server_error", "message": str(error)}
        self._emit("failed", response=self._response | {"status": "failed", "error": reason})
        return self.new_events()

    def _read_pieces(self) -> None:
        """Pieces that came together go out as one delta."""
        joined: list[tuple[Kind, list[str]]] = []
        for kind, text in self._choice.pieces[self._pieces :]:
            if kind == "call" or not joined or joined[-1][0] != kind:
                joined.append((kind, []))
            joined[-1][1].append(text)
        self._pieces = len(self._choice.pieces)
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
            "id": f"{_NAMES[kind][0]}_{uuid.uuid4().hex}",
            "type": kind,
            "status": "in_progress",
        }
        if kind == "function_call":
            item |= {"call_id": call_id(), "name": name, "arguments": ""}
        elif kind == "message":
            item |= {"content": [], "role": "assistant"}
        else:
            item |= {"content": [], "summary": []}
        self._items.append(item)
        self._text = []
        self._emit("output_item.added", output_index=len(self._items) - 1, item=item)
        if kind != "function_call":
            self._emit("content_part.added", **self._place(), part=self._part())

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
            self._emit("content_part.done", **self._place(), part=self._part())
        item["status"] = status
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self) -> dict[str, Any]:
        kind = _NAMES[self._items[-1]["type"]][1]
        more: dict[str, Any] = {"annotations": [], "logprobs": []} if kind == "output_text" else {}
        return {"type": kind, "text": "".join(self._text), **more}

    def _place(self) -> dict[str, Any]:
        item = self._items[-1]
        inner = {} if item["type"] == "function_call" else {"content_index": 0}
        return {"item_id": item["id"], "output_index": len(self._items) - 1, **inner}

    def _emit_for_text(self, stage: str, **fields: Any) -> None:
        kind = self._items[-1]["type"]
        more: dict[str, Any] = {"logprobs": []} if kind == "message" else {}
        self._emit(f"{_NAMES[kind][1]}.{stage}", **self._place(), **fields, **more)

    def _emit(self, stage: str, /, **fields: Any) -> None:
        if self._stream:
            content = {"type": f"response.{stage}", "sequence_number": self._sequence, **fields}
            self._events.append(f"event: response.{stage}\n".encode() + event(content))
            self._sequence += 1
