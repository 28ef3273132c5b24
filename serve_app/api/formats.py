"""A choice as /v1/chat/completions and /v1/completions each write it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from replica.protocol.outputs import Logprobs
from replica.text.output_processor import Choice, OutputProcessor
from replica.text.tokenizer import Tokenizer
from serve_app.api.bodies import ChatBody, CompletionBody
from serve_app.api.replies import Cursor, call_id


@dataclass
class ChatFormat:
    tokenizer: Tokenizer
    body: ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choice(self, place: Cursor, part: Choice, first: bool) -> dict[str, Any]:
        logprobs = None
        if self.body.logprobs:
            entries = map(self._entry, part.token_ids, part.logprobs)
            logprobs = {"content": list(entries), "refusal": None}
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        calls, reasoning = self._calls(place, part), part.reasoning_content
        message["content"] = part.text or (
            None if calls or (reasoning and self.body.stream) else ""
        )
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        if self.body.stream:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {**message, "refusal": None}, "logprobs": logprobs}

    def _calls(self, place: Cursor, part: Choice) -> list[dict[str, Any]]:
        """The first may carry on a call of an earlier chunk."""
        calls: dict[int, dict[str, Any]] = {}
        for kind, text in part.pieces:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls[place.calls] = {"id": call_id(), "type": "function", "function": function}
                place.calls += 1
            elif kind == "arguments":
                call = calls.setdefault(place.calls - 1, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
        if self.body.stream:
            return [{"index": index, **call} for index, call in calls.items()]
        return list(calls.values())

    def _entry(self, token: int, scores: Logprobs) -> dict[str, Any]:
        top = list(map(self._token, scores.top_tokens, scores.top_logprobs))
        return self._token(token, scores.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        raw = self.tokenizer.token_bytes(token)
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(raw)}


@dataclass
class CompletionFormat:
    tokenizer: Tokenizer
    body: CompletionBody
    answers: list[OutputProcessor]
    prompts: list[str]  # as text, where `echo` or `logprobs` needs them
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def choice(self, place: Cursor, part: Choice, first: bool) -> dict[str, Any]:
        echo, prompt = self.body.echo and first, place.prompt
        text = self.prompts[prompt] + part.text if echo else part.text
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens = part.token_ids
        scores: Sequence[Logprobs | None] = part.logprobs
        offsets = [len(self.prompts[prompt]) + offset for offset in part.text_offsets]
        if echo:
            answer = self.answers[prompt]
            tokens = answer.request.prompt + tokens
            scores = [None, *answer.prompt_logprobs, *scores]
            offsets = self._offsets(self.prompts[prompt], answer.request.prompt) + offsets
        logprobs = {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [entry and entry.logprob for entry in scores],
            "top_logprobs": list(map(self._top, tokens, scores)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: int, scores: Logprobs | None) -> dict[str, float] | None:
        """The likeliest tokens, and the chosen one even if it is not among them."""
        if scores is None:
            return None
        top: dict[str, float] = {}
        ranked = zip(scores.top_tokens, scores.top_logprobs, strict=True)
        for candidate, logprob in *ranked, (token, scores.logprob):
            top.setdefault(self._name(candidate), logprob)
        return top

    def _name(self, token: int) -> str:
        raw = self.tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _offsets(self, text: str, tokens: list[int]) -> list[int]:
        """Where each token begins in `text`, which may lack a BOS and an opening space."""
        raw, at, characters, offsets = text.encode(), 0, 0, []
        for piece in map(self.tokenizer.token_bytes, tokens):
            offsets.append(characters)
            for form in piece, piece.removeprefix(b" "):
                if raw.startswith(form, at):
                    at += len(form)
                    characters += sum(byte & 0xC0 != 0x80 for byte in form)
                    break
        return offsets
