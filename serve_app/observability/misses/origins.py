"""Maps a block of a prompt back to the message and the character offset that it came from."""

import re
import secrets
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from replica.errors import RequestError
from replica.text.chat import Chat
from replica.text.chat_template import ChatTemplate
from replica.text.tokenizer import Tokenizer

# Where a block is: before a chat's last message, at the start of it, or well inside it. A raw
# prompt counts as all body.
Region: TypeAlias = Literal["history", "last_message_start", "last_message_body"]

_TEMPLATE_CHARACTERS = 80  # that a template may put around the last message
_OPENING_CHARACTERS = 160  # that different questions may begin with


class Location(NamedTuple):
    message: int | None = None
    offset: int | None = None  # in characters


class _Span(NamedTuple):
    start: int
    end: int


class Origin(Protocol):
    """The request text from which a prompt was tokenized."""

    def region(self, tokens: list[int], block: range) -> Region:
        """Which part of the request a block is in. This is cheap and approximate."""

    def locate(self, tokens: list[int], block: range) -> Location:
        """Where a block's text begins. This tokenizes the prompt again."""


@dataclass
class RawOrigin:
    tokenizer: Tokenizer
    text: str | None  # None for token ids and embeddings
    add_special_tokens: bool

    def region(self, tokens: list[int], block: range) -> Region:
        return "last_message_body"

    def locate(self, tokens: list[int], block: range) -> Location:
        if self.text is None:
            return Location()
        return Location(
            None, self.tokenizer.starts(self.text, self.add_special_tokens)[block.start]
        )


@dataclass
class ChatOrigin:
    tokenizer: Tokenizer
    template: ChatTemplate
    chat: Chat

    def region(self, tokens: list[int], block: range) -> Region:
        last = len(self.chat.messages[-1]["content"])
        after = len(self.tokenizer.decode(tokens[block.stop :]))
        if after > last + _TEMPLATE_CHARACTERS:
            return "history"
        return "last_message_body" if after < last - _OPENING_CHARACTERS else "last_message_start"

    def locate(self, tokens: list[int], block: range) -> Location:
        try:
            text, spans = self._render()
        except RequestError:
            return Location()
        starts, ends = self.tokenizer.starts(text, False), (block.start, block.stop)
        if len(starts) == len(tokens):
            begin, end = (starts[at] if at < len(starts) else len(text) for at in ends)
        else:  # a message spells a special token
            begin, end = (len(self.tokenizer.decode(tokens[:at])) for at in ends)
        previous = None
        for index, span in spans.items():
            content = self.chat.messages[index]["content"]
            if begin < span.end and span.start < end:
                if begin <= span.start:
                    return Location(index, 0)
                indent = len(content) - len(content.lstrip())
                return Location(index, min(indent + begin - span.start, len(content)))
            if span.end <= begin:
                previous = index
        # Between messages lie the template's own text, the tools, and an assistant's calls.
        for index in () if previous is None else (previous, previous + 1):
            if index < len(self.chat.messages) and "tool_calls" in self.chat.messages[index]:
                return Location(index, None)
        return Location()

    def _render(self) -> tuple[str, dict[int, _Span]]:
        """Return the prompt's text, and the span of each message's content in it."""
        nonce, marked = f"{secrets.randbelow(10**30):030d}", []
        for index, message in enumerate(self.chat.messages):
            content, sentinel = message["content"], f"{nonce}{index:07d}"
            if stripped := content.strip():  # inside the whitespace that a template may trim
                content = content.replace(stripped, sentinel + stripped + sentinel, 1)
            marked.append(message | {"content": content})
        rendered = self.template.render(marked, self.chat.tools, self.chat.chat_template_kwargs)
        pieces = re.split(nonce + r"(\d{7})", rendered)
        spans, length = dict[int, _Span](), 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            index = int(number)
            start = spans[index].start if index in spans else length
            spans[index] = _Span(start, length)
        return "".join(pieces[::2]), spans
