"""Finds the place in a request's own text that a token of its prompt came from."""

import re
import secrets
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from replica.errors import RequestError
from replica.text.chat import Chat
from replica.text.chat_template import ChatTemplate
from replica.text.tokenizer import Tokenizer

# Before a chat's last message, at the start of it, or well inside it. A raw prompt is one message.
Part: TypeAlias = Literal["earlier", "question", "inside"]

_FRAME_CHARACTERS = 80  # that a template may put around the last message
_OPENING_CHARACTERS = 160  # that different questions may begin with


class Place(NamedTuple):
    message: int | None = None
    offset: int | None = None  # in characters


class Origin(Protocol):
    def part(self, tokens: list[int], block: range) -> Part:
        """Roughly and cheaply, where a block of the prompt lies."""

    def place(self, tokens: list[int], block: range) -> Place:
        """Where its text begins."""


@dataclass
class RawOrigin:
    tokenizer: Tokenizer
    text: str | None  # None for token ids and embeddings
    add_special_tokens: bool

    def part(self, tokens: list[int], block: range) -> Part:
        return "inside"

    def place(self, tokens: list[int], block: range) -> Place:
        if self.text is None:
            return Place()
        return Place(None, self.tokenizer.starts(self.text, self.add_special_tokens)[block.start])


@dataclass
class ChatOrigin:
    tokenizer: Tokenizer
    template: ChatTemplate
    chat: Chat

    def part(self, tokens: list[int], block: range) -> Part:
        last = len(self.chat.messages[-1]["content"])
        after = len(self.tokenizer.decode(tokens[block.stop :]))
        if after > last + _FRAME_CHARACTERS:
            return "earlier"
        return "inside" if after < last - _OPENING_CHARACTERS else "question"

    def place(self, tokens: list[int], block: range) -> Place:
        try:
            text, spans = self._render()
        except RequestError:
            return Place()
        starts, ends = self.tokenizer.starts(text, False), (block.start, block.stop)
        if len(starts) == len(tokens):
            begin, end = (starts[at] if at < len(starts) else len(text) for at in ends)
        else:  # a message spells a special token
            begin, end = (len(self.tokenizer.decode(tokens[:at])) for at in ends)
        previous = None
        for index, (first, last) in spans.items():
            content = self.chat.messages[index]["content"]
            if begin < last and first < end:
                indent = len(content) - len(content.lstrip())
                return Place(
                    index, min(indent + begin - first, len(content)) if begin > first else 0
                )
            previous = index if last <= begin else previous
        # Between messages lie the template's own text, the tools, and an assistant's calls.
        for index in () if previous is None else (previous, previous + 1):
            if index < len(self.chat.messages) and "tool_calls" in self.chat.messages[index]:
                return Place(index, None)
        return Place()

    def _render(self) -> tuple[str, dict[int, tuple[int, int]]]:
        """Return the prompt's text, and where each message's content is in it."""
        nonce, marked = f"{secrets.randbelow(10**30):030d}", []
        for index, message in enumerate(self.chat.messages):
            content, mark = message["content"], f"{nonce}{index:07d}"
            if core := content.strip():  # the marks go inside what a template may trim
                content = content.replace(core, mark + core + mark, 1)
            marked.append(message | {"content": content})
        rendered = self.template.render(marked, self.chat.tools, self.chat.chat_template_kwargs)
        pieces = re.split(nonce + r"(\d{7})", rendered)
        spans, length = dict[int, tuple[int, int]](), 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            spans[int(number)] = spans.get(int(number), (length,))[0], length
        return "".join(pieces[::2]), spans
