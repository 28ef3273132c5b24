"""Maps a block of a prompt back to the message and the character offset that it came from."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, TypeAlias

from replica.errors import RequestError
from replica.text.messages import Chat
from replica.text.template.chat_template import ChatTemplate
from replica.text.template.escaping import new_nonce
from replica.text.tokenizer import Tokenizer
from serve_app.observability.misses.rewrites import find_rewrite

# Where a block is: before a chat's last message, at the start of it, or well inside it. A raw
# prompt counts as all body.
Region: TypeAlias = Literal["history", "last_message_start", "last_message_body"]

_TEMPLATE_CHARACTERS = 80  # that a template may put around the last message
_OPENING_CHARACTERS = 160  # that different questions may begin with
_MAX_CHARACTER_BYTES = 4
_OPENING_MESSAGES, _OPENING_BYTES = 4, 160  # what may come before a message of the opening


class Location(NamedTuple):
    message: int | None = None
    offset: int | None = None  # in characters
    end: int | None = None


class _Span(NamedTuple):
    start: int
    end: int


class Origin(Protocol):
    """The request text from which a prompt was tokenized."""

    def opening(self, tokens: list[int]) -> tuple[list[bytes], int]:
        """The contents of the messages that begin in the first blocks, and the number of all."""

    def region(self, tokens: list[int], block: range) -> Region:
        """Which part of the request a block is in. This is cheap and approximate."""

    def locate(self, tokens: list[int], block: range, known: int) -> Location:
        """Where a block's text lies: past the first `known` messages, if it reaches further."""

    def is_rewritten(self, tokens: list[int], block: range) -> bool:
        """Whether the chat template has changed this block since the turn before."""


@dataclass
class RawOrigin:
    tokenizer: Tokenizer
    text: str | None  # None for token ids and embeddings
    add_special_tokens: bool

    def opening(self, tokens: list[int]) -> tuple[list[bytes], int]:
        return [array("I", tokens).tobytes()], 1

    def region(self, tokens: list[int], block: range) -> Region:
        return "last_message_body"

    def locate(self, tokens: list[int], block: range, known: int) -> Location:
        if self.text is None:
            return Location()
        span = _block_span(self.tokenizer, self.text, self.add_special_tokens, tokens, block)
        return Location(None, *span)

    def is_rewritten(self, tokens: list[int], block: range) -> bool:
        return False


@dataclass
class ChatOrigin:
    tokenizer: Tokenizer
    template: ChatTemplate
    chat: Chat  # with only the messages that are in the prompt
    rendered: list[int]  # the template's tokens, before earlier turns were replayed
    shifts: Sequence[tuple[int, int]] = ()  # see `Replay`
    kept: list[int] | None = None  # after truncation, the messages' indices in the request

    def opening(self, tokens: list[int]) -> tuple[list[bytes], int]:
        contents: list[bytes] = []
        for message in self.chat.messages[:_OPENING_MESSAGES]:
            if sum(map(len, contents)) <= _OPENING_BYTES:
                contents.append(message["content"].encode(errors="surrogatepass"))
        return contents, len(self.chat.messages)

    def region(self, tokens: list[int], block: range) -> Region:
        last = len(self.chat.messages[-1]["content"])
        enough = _MAX_CHARACTER_BYTES * (last + _TEMPLATE_CHARACTERS + 1)  # a token has a byte
        after = len(_spell(self.tokenizer, tokens[block.stop :][:enough]).decode(errors="ignore"))
        if after > last + _TEMPLATE_CHARACTERS:
            return "history"
        return "last_message_body" if after < last - _OPENING_CHARACTERS else "last_message_start"

    def locate(self, tokens: list[int], block: range, known: int) -> Location:
        found = self._locate(block, known)
        if self.kept is None or found.message is None:
            return found
        return found._replace(message=self.kept[found.message])

    def is_rewritten(self, tokens: list[int], block: range) -> bool:
        try:
            text = self.template.render(self.chat)
            change = find_rewrite(self.template, self.chat, text)
        except RequestError:
            return False
        if change is None:
            return False
        begin, end = self._span(text, block)
        if begin <= change.stop:
            return change.start <= end
        # A turn that was replayed may differ only further on, where its spelling does.
        index = self._locate(block, 0).message
        return index is not None and "tool_calls" in self.chat.messages[index]

    def _span(self, text: str, block: range) -> _Span:
        shift = next((gained for at, gained in reversed(self.shifts) if at <= block.start), 0)
        start = min(block.start - shift, len(self.rendered) - 1)
        block = range(start, min(start + len(block), len(self.rendered)))
        return _block_span(self.tokenizer, text, False, self.rendered, block)

    def _locate(self, block: range, known: int) -> Location:
        try:
            text, spans = self._render()
        except RequestError:
            return Location()
        begin, end = self._span(text, block)
        if covered := [n for n, span in spans.items() if begin < span.end and span.start < end]:
            index = next((n for n in covered if n >= known), covered[0])
            content, start = self.chat.messages[index]["content"], spans[index].start
            indent = len(content) - len(content.lstrip())
            first, last = (min(indent + at - start, len(content)) for at in (begin, end))
            return Location(index, first if begin > start else 0, last)
        previous = max((n for n, span in spans.items() if span.end <= begin), default=None)
        # Between messages lie the template's own text, the tools, and an assistant's calls.
        for index in () if previous is None else (previous, previous + 1):
            if index < len(self.chat.messages) and "tool_calls" in self.chat.messages[index]:
                return Location(index, None)
        return Location()

    def _render(self) -> tuple[str, dict[int, _Span]]:
        """Return the prompt's text, and the span of each message's content in it."""
        nonce, marked = new_nonce(), []
        for index, message in enumerate(self.chat.messages):
            content, sentinel = message["content"], f"{nonce}{index:07d}"
            if stripped := content.strip():  # inside the whitespace that a template may trim
                content = content.replace(stripped, sentinel + stripped + sentinel, 1)
            marked.append(message | {"content": content})
        rendered = self.template.render(replace(self.chat, messages=marked))
        pieces = re.split(nonce + r"(\d{7})", rendered)
        spans, length = dict[int, _Span](), 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            index = int(number)
            start = spans[index].start if index in spans else length
            spans[index] = _Span(start, length)
        return "".join(pieces[::2]), spans


def _spell(tokenizer: Tokenizer, tokens: list[int]) -> bytes:
    """Unlike `decode`, this lets the event loop have the GIL while it reads a long prompt."""
    return b"".join(map(tokenizer.token_bytes, tokens))


def _block_span(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, tokens: list[int], block: range
) -> _Span:
    """The characters of `text` that a block of its tokens covers."""
    head = _spell(tokenizer, tokens[: block.start])
    body = _spell(tokenizer, tokens[block.start : block.stop])
    before, through = head.decode(errors="ignore"), (head + body).decode(errors="ignore")
    if not text.startswith(through):  # the tokenizer has added to the text, or normalized it
        starts = [*tokenizer.starts(text, add_special_tokens), len(text)]
        if len(starts) == len(tokens) + 1:  # or else a message spells a special token
            return _Span(starts[block.start], max(starts[block.start : block.stop + 1]))
    return _Span(len(before), len(through))
