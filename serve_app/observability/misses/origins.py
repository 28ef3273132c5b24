"""Maps a block of a prompt back to the message and the character offset that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias

from replica.errors import RequestError
from replica.protocol.token_ids import token_ids
from replica.text.messages import Chat
from replica.text.template.chat_template import ChatTemplate
from replica.text.tokenizer import Tokenizer
from serve_app.observability.misses.rewrites import find_rewrite
from serve_app.observability.misses.spans import Excerpt, block_span, excerpt, spell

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


class Origin(Protocol):
    """The request text from which a prompt was tokenized."""

    def opening(self, tokens: Sequence[int]) -> tuple[list[bytes], int]:
        """The contents of the messages that begin in the first blocks, and the number of all."""

    def region(self, tokens: Sequence[int], block: range) -> Region:
        """Which part of the request a block is in. This is cheap and approximate."""

    def locate(self, tokens: Sequence[int], block: range, known: int) -> Location:
        """Where a block's text lies: past the first `known` messages, if it reaches further."""

    def is_rewritten(self, tokens: Sequence[int], block: range) -> bool:
        """Whether the chat template has changed this block since the turn before."""


@dataclass
class RawOrigin:
    tokenizer: Tokenizer
    text: str | None  # None for token ids and embeddings
    add_special_tokens: bool

    def opening(self, tokens: Sequence[int]) -> tuple[list[bytes], int]:
        return [token_ids(tokens).tobytes()], 1

    def region(self, tokens: Sequence[int], block: range) -> Region:
        return "last_message_body"

    def locate(self, tokens: Sequence[int], block: range, known: int) -> Location:
        if self.text is None:
            return Location()
        rest = tokens[block.start :]
        span = block_span(self.tokenizer, self.text, self.add_special_tokens, rest, len(block))
        return Location(None, span.start, span.end)

    def is_rewritten(self, tokens: Sequence[int], block: range) -> bool:
        return False


@dataclass
class ChatOrigin:
    tokenizer: Tokenizer
    template: ChatTemplate
    chat: Chat  # with only the messages that are in the prompt
    rendered: Sequence[int]  # the template's tokens, before earlier turns were replayed
    shifts: Sequence[tuple[int, int]] = ()  # see `Replay`
    kept: list[int] | None = None  # after truncation, the messages' indices in the request
    _excerpts: dict[range, Excerpt] = field(default_factory=dict, init=False)

    def opening(self, tokens: Sequence[int]) -> tuple[list[bytes], int]:
        contents: list[bytes] = []
        for message in self.chat.messages[:_OPENING_MESSAGES]:
            if sum(map(len, contents)) <= _OPENING_BYTES:
                contents.append(message["content"].encode(errors="surrogatepass"))
        return contents, len(self.chat.messages)

    def region(self, tokens: Sequence[int], block: range) -> Region:
        last = len(self.chat.messages[-1]["content"])
        enough = _MAX_CHARACTER_BYTES * (last + _TEMPLATE_CHARACTERS + 1)  # a token has a byte
        after = len(
            spell(self.tokenizer, tokens[block.stop : block.stop + enough]).decode(errors="ignore")
        )
        if after > last + _TEMPLATE_CHARACTERS:
            return "history"
        return "last_message_body" if after < last - _OPENING_CHARACTERS else "last_message_start"

    def locate(self, tokens: Sequence[int], block: range, known: int) -> Location:
        found = self._locate(block, known)
        if self.kept is None or found.message is None:
            return found
        return found._replace(message=self.kept[found.message])

    def is_rewritten(self, tokens: Sequence[int], block: range) -> bool:
        try:
            chat = self._excerpt(block).chat
            text = self.template.render(chat)
            change = find_rewrite(self.template, chat, text)
        except RequestError:
            return False
        if change is None:
            return False
        span = block_span(self.tokenizer, text, False, self._rest(block), len(block))
        if span.start <= change.stop:
            return change.start <= span.end
        # A turn that was replayed may differ only further on, where its spelling does.
        index = self._locate(block, 0).message
        return index is not None and "tool_calls" in self.chat.messages[index]

    def _rest(self, block: range) -> Sequence[int]:
        """The template's tokens from a block of the prompt on."""
        shift = next((gained for at, gained in reversed(self.shifts) if at <= block.start), 0)
        return self.rendered[min(block.start - shift, len(self.rendered) - 1) :]

    def _excerpt(self, block: range) -> Excerpt:
        if block not in self._excerpts:
            self._excerpts[block] = excerpt(
                self.tokenizer, self.template, self.chat, self._rest(block), len(block)
            )
        return self._excerpts[block]

    def _locate(self, block: range, known: int) -> Location:
        try:
            _, spans, (begin, end, _) = self._excerpt(block)
        except RequestError:
            return Location()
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
