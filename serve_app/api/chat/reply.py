"""A reply of /v1/chat/completions."""

from collections import Counter
from typing import Any

from replica.protocol.outputs import Logprobs
from serve_app.api.chat.request import ChatBody
from serve_app.api.formatter import ChoicesFormatter
from serve_app.api.json_pieces import batches, json_array, json_object
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.client.events import ChoiceDelta


class ChatFormatter(ChoicesFormatter):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, prompts: list[RenderedPrompt], renderer: Renderer) -> None:
        super().__init__(body, renderer)
        self._body, self._prompt = body, prompts[0]
        self._num_calls = Counter[int]()  # begun so far, by choice

    def _choice_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        new, stream, logprobs = delta.new, self._body.stream, None
        if self._body.logprobs:
            entries = map(self._entry, new.token_ids, new.logprobs)
            logprobs = json_object({"content": json_array(batches(entries)), "refusal": None})
        message: dict[str, Any] = {"role": "assistant"} if delta.first else {}
        calls, reasoning = self._tool_calls(delta), new.reasoning_content
        message["content"] = new.text or (None if calls or (reasoning and stream) else "")
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        if stream:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {**message, "refusal": None}, "logprobs": logprobs}

    def _tool_calls(self, delta: ChoiceDelta) -> list[dict[str, Any]]:
        """In a stream, the first may add arguments to a call from an earlier chunk."""
        calls: dict[int, dict[str, Any]] = {}
        for kind, text in delta.new.pieces:
            begun = self._num_calls[delta.choice_index]
            if kind == "call":
                function = {"name": text, "arguments": ""}
                call_id = self._prompt.call_id(delta.choice_index, begun)
                calls[begun] = {"id": call_id, "type": "function", "function": function}
                self._num_calls[delta.choice_index] += 1
            elif kind == "arguments":
                call = calls.setdefault(begun - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        if self._body.stream:
            return [{"index": index, **call} for index, call in calls.items()]
        return list(calls.values())

    def _entry(self, token: int, entry: Logprobs) -> dict[str, Any]:
        top = list(map(self._token, entry.top_tokens, entry.top_logprobs))
        return self._token(token, entry.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        raw = self._tokenizer.token_bytes(token)
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(raw)}
