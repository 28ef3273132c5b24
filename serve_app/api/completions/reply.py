"""A reply of /v1/completions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, tee
from typing import Any, TypeAlias

from replica.protocol.outputs import Logprobs
from serve_app.api.completions.request import CompletionBody
from serve_app.api.formatter import ChoicesFormatter
from serve_app.api.json_pieces import batches, json_array, json_object
from serve_app.api.renderer import RenderedPrompt, Renderer
from serve_app.client.events import ChoiceDelta

_COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"
_Columns: TypeAlias = Sequence[Iterator[list[bytes]]]  # from `batches`, in that order


class CompletionFormatter(ChoicesFormatter):
    id_prefix = "cmpl"
    reply_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, body: CompletionBody, prompts: list[RenderedPrompt], renderer: Renderer
    ) -> None:
        super().__init__(body, renderer)
        self._body, self._prompts = body, prompts
        self._echoes: dict[int, list[_Columns]] = {}  # by prompt, for its choices yet to begin

    def _choice_fields(self, delta: ChoiceDelta) -> dict[str, Any]:
        new, prompt = delta.new, self._prompts[delta.prompt_index]
        echo = self._body.echo and delta.first
        text = prompt.text + new.text if echo else new.text
        if self._body.logprobs is None:
            return {"text": text, "logprobs": None}
        offsets = (len(prompt.text) + offset for offset in new.text_offsets)
        parts = [self._echo(delta)] if echo else []
        parts.append(self._columns(new.token_ids, new.logprobs, offsets))
        arrays = [json_array(chain(*column)) for column in zip(*parts, strict=True)]
        return {"text": text, "logprobs": json_object(dict(zip(_COLUMNS, arrays, strict=True)))}

    def _echo(self, delta: ChoiceDelta) -> _Columns:
        """The prompt's logprobs, which are encoded once for all of its choices."""
        if delta.prompt_index not in self._echoes:
            prompt = self._prompts[delta.prompt_index]
            tokens, entries = prompt.request.prompt, [None, *delta.prompt_logprobs]
            columns = self._columns(tokens, entries, self._offsets(prompt.text, tokens))
            copies = (tee(column, prompt.request.sampling.n) for column in columns)
            self._echoes[delta.prompt_index] = [*zip(*copies, strict=True)]
        return self._echoes[delta.prompt_index].pop()

    def _columns(
        self, tokens: Sequence[int], entries: Sequence[Logprobs | None], offsets: Iterable[int]
    ) -> _Columns:
        logprobs = (entry and entry.logprob for entry in entries)
        columns = map(self._name, tokens), logprobs, map(self._top, tokens, entries), offsets
        return [batches(column) for column in columns]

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

    def _offsets(self, text: str, tokens: Sequence[int]) -> Iterator[int]:
        """Where each token begins in `text`, which may lack a BOS and an opening space."""
        raw, at, characters = text.encode(), 0, 0
        for piece in map(self._tokenizer.token_bytes, tokens):
            yield characters
            for form in piece, piece.removeprefix(b" "):
                if raw.startswith(form, at):
                    at += len(form)
                    characters += sum(byte & 0xC0 != 0x80 for byte in form)
                    break
