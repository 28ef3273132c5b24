"""A reply of /v1/messages: its content blocks, and the events that build them in a stream."""

import uuid
from itertools import count
from typing import Any

from replica.text.output_processor import Choice
from serve_app.api.formatter import named_event
from serve_app.api.json_pieces import Pieces, encode, json_object
from serve_app.api.messages.blocks import signature, tool_input
from serve_app.api.messages.request import MessagesBody
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.client.events import ChoiceDelta, Finished, Progress
from serve_app.http.errors import ApiError

_BLOCK_OF = {
    "content": "text",
    "reasoning": "thinking",
    "call": "tool_use",
    "arguments": "tool_use",
}


class MessagesFormatter:
    def __init__(
        self, body: MessagesBody, prompts: list[RenderedPrompt], renderer: Renderer
    ) -> None:
        self._stream, self._prompt_tokens = body.stream, len(prompts[0].request.prompt)
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._call_ids = (prompts[0].call_id(0, number) for number in count())
        self._has_grammar = bool(prompts[0].request.sampling.grammar)
        self._eager_tools = [t.get("name") for t in body.tools if t.get("eager_input_streaming")]
        self._blocks: list[dict[str, Any]] = []  # all but the last are complete
        self._texts: list[str] = []  # of the last block
        self._num_sent = 0  # of those texts
        self._unsent: list[bytes] = []
        self._has_started = False
        self._message: dict[str, Any] = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": renderer.name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def reply(self, finished: Finished) -> Pieces:
        stop, usage = self._finish(finished)
        return json_object(self._message | stop | {"usage": usage, "cache": finished.cache})

    def encode(self, event: Progress | Finished) -> list[bytes]:
        if isinstance(event, Finished):
            stop, usage = self._finish(event)
            self._emit("message_delta", delta=stop, usage=usage)
            self._emit("message_stop", cache=event.cache)
        else:
            self._add(event.deltas)
        unsent, self._unsent = self._unsent, []
        return unsent

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def encode_error(self, error: ApiError) -> bytes:
        return named_event(error.anthropic_body)

    def _finish(self, finished: Finished) -> tuple[dict[str, Any], dict[str, Any]]:
        """Why the message stopped, and its usage."""
        self._add(finished.deltas)
        self._close_block()
        used, choice = finished.usage, finished.deltas[0].new
        usage = self._usage(used.cached_tokens, used.completion_tokens)
        if used.reasoning_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": used.reasoning_tokens}
        reason = self._stop_reason(choice)
        sequence = choice.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}, usage

    def _stop_reason(self, choice: Choice) -> str:
        if choice.finish_reason == "length":
            return "max_tokens"
        if choice.stop_string and choice.finish_reason != "tool_calls":
            return "stop_sequence"
        return "tool_use" if any(b["type"] == "tool_use" for b in self._blocks) else "end_turn"

    def _usage(self, cached_tokens: int, output_tokens: int) -> dict[str, Any]:
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": output_tokens,
        }

    def _add(self, deltas: list[ChoiceDelta]) -> None:
        for delta in deltas:
            # Some clients read the input's usage only here, and it comes with the first token.
            if not self._has_started:
                self._has_started, usage = True, self._usage(delta.cached_tokens, 0)
                self._emit("message_start", message=self._message | {"usage": usage})
            for kind, text in delta.new.pieces:
                if kind == "call":
                    self._open_block("tool_use", id=next(self._call_ids), name=text, input={})
                elif text:
                    self._add_text(_BLOCK_OF[kind], text)
        self._send_text()

    def _add_text(self, kind: str, text: str) -> None:
        if not self._blocks or self._blocks[-1]["type"] != kind:
            more = {"signature": ""} if kind == "thinking" else {}
            self._open_block(kind, **{kind: ""}, **more)
        self._texts.append(text)

    def _send_text(self) -> None:
        text, self._num_sent = "".join(self._texts[self._num_sent :]), len(self._texts)
        kind = text and self._blocks[-1]["type"]
        if kind == "text" or (kind == "thinking" and not self._omits_thinking):
            self._emit_delta(f"{kind}_delta", **{kind: text})
        elif kind == "tool_use" and self._streams_input():
            self._emit_delta("input_json_delta", partial_json=text)

    def _streams_input(self) -> bool:
        """Arguments that may be malformed wait for their end, as a client's parser would raise."""
        return self._has_grammar or self._blocks[-1]["name"] in self._eager_tools

    def _open_block(self, kind: str, /, **fields: Any) -> None:
        self._close_block()
        block = {"type": kind, **fields}
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._texts, self._num_sent = [], 0

    def _close_block(self) -> None:
        if not self._blocks:
            return
        self._send_text()
        block, text = self._blocks[-1], "".join(self._texts)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block["thinking"] = "" if self._omits_thinking else text
            block["signature"] = signature(text if self._omits_thinking else "")
            self._emit_delta("signature_delta", signature=block["signature"])
        else:
            block["input"] = tool_input(text)
            if not self._streams_input():
                self._emit_delta("input_json_delta", partial_json=encode(block["input"]).decode())
        self._emit("content_block_stop", index=len(self._blocks) - 1)

    def _emit_delta(self, kind: str, /, **fields: Any) -> None:
        delta = {"type": kind, **fields}
        self._emit("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _emit(self, kind: str, /, **fields: Any) -> None:
        if self._stream:
            self._unsent.append(named_event({"type": kind, **fields}))
