"""A reply of /v1/completions."""

from collections.abc import Sequence
from typing import Any

from replica.protocol.outputs import Logprobs
from serve_app.api.completions.request import CompletionBody
from serve_app.api.formatter import ChoicesFormatter
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.client.events import ChoiceDelta


class CompletionFormatter(ChoicesFormatter):
    id_prefix = "cmpl"
    reply_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, prompts: list[RenderedPrompt], renderer: Renderer
    ) -> None:
        super().__init__(body, renderer)
        self._body, self._prompts = body, prompts

    def _choice_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        new, prompt = delta.new, self._prompts[delta.prompt_index]
        echo = self._body.echo and delta.first
        text = prompt.text + new.text if echo else new.text
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens = new.token_ids
        entries: Sequence[Logprobs | None] = new.logprobs
        offsets = [len(prompt.text) + offset for offset in new.text_offsets]
        if echo:
            tokens = prompt.request.prompt + tokens
            entries = [None, *delta.prompt_logprobs, *entries]
            offsets = self._offsets(prompt.text, prompt.request.prompt) + offsets
        logprobs = {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": list(map(self._top, tokens, entries)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _top(self, token: int, entry: Logprobs | None) -> dict[str, float] | None:
        """The likeliest tokens, and the chosen one even if it is not among them."""
        if entry is None:
            return None
        top: dict[str, float] = {}
        ranked = zip(entry.top_tokens, entry.top_logprobs, strict=True)
        for candidate, logprob in *ranked, (token, entry.logprob):
            top.setdefault(self._name(candidate), logprob)
        return top

    def _name(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _offsets(self, text: str, tokens: list[int]) -> list[int]:
        """Where each token begins in `text`, which may lack a BOS and an opening space."""
        raw, at, characters, offsets = text.encode(), 0, 0, []
        for piece in map(self._tokenizer.token_bytes, tokens):
            offsets.append(characters)
            for form in piece, piece.removeprefix(b" "):
                if raw.startswith(form, at):
                    at += len(form)
                    characters += sum(byte & 0xC0 != 0x80 for byte in form)
                    break
        return offsets
