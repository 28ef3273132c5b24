"""Finds the characters of a prompt's text that a block of its tokens, or a message, covers.

A block is counted from the prompt's end, so that this costs no more than the tokens after it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from replica.errors import RequestError
from replica.text.messages import Chat, Message
from replica.text.template.chat_template import ChatTemplate
from replica.text.template.escaping import new_nonce
from replica.text.tokenizer import Tokenizer

_MARGIN_CHARACTERS = 1024  # after which a text's end has the tokens that it has in the whole


class Span(NamedTuple):
    start: int
    end: int
    exact: bool = True  # False: the tokens do not spell the text, and this is an estimate


class Excerpt(NamedTuple):
    """A chat, without any messages that lie far before a block, as its template writes it."""

    chat: Chat
    contents: dict[int, Span]  # by the messages' indices in the whole chat
    block: Span


def spell(tokenizer: Tokenizer, tokens: Sequence[int]) -> bytes:
    """Unlike `decode`, this lets the event loop have the GIL while it reads a long prompt."""
    return b"".join(map(tokenizer.token_bytes, tokens))


def block_span(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, rest: Sequence[int], size: int
) -> Span:
    """`rest` are the text's last tokens, of which the first `size` are the block."""
    raw, tail = text.encode(), spell(tokenizer, rest)
    if not (exact := raw.endswith(tail)):  # the tokenizer has added to the text, or normalized it
        skipped = max(0, len(text) - 2 * len(tail) - _MARGIN_CHARACTERS)
        ids, starts = tokenizer.starts(text[skipped:], add_special_tokens)
        if ids[-len(rest) :] == list(rest):  # or else a message spells a special token
            own = [*starts[-len(rest) :], len(text) - skipped][: size + 1]
            return Span(skipped + own[0], skipped + max(own))
    start = max(0, len(raw) - len(tail))
    end = start + len(spell(tokenizer, rest[:size]))
    before, through = (raw[:at].decode(errors="ignore") for at in (start, end))
    return Span(len(before), len(through), exact)


def excerpt(
    tokenizer: Tokenizer, template: ChatTemplate, chat: Chat, rest: Sequence[int], size: int
) -> Excerpt:
    """See `block_span`. Messages are left out only if the template still ends in these tokens."""

    def render(indices: Sequence[int]) -> Excerpt:
        text, contents = _render_with_spans(template, chat, indices)
        shorter = replace(chat, messages=[chat.messages[index] for index in indices])
        return Excerpt(shorter, contents, block_span(tokenizer, text, False, rest, size))

    if first := _first_needed(chat.messages, len(spell(tokenizer, rest))):
        with suppress(RequestError):
            found = render([*_context(chat.messages, first), *range(first, len(chat.messages))])
            starts = [span.start for index, span in found.contents.items() if index >= first]
            if found.block.exact and starts and min(starts) <= found.block.start:
                return found
    return render(range(len(chat.messages)))


def _first_needed(messages: list[Message], characters: int) -> int:
    """The last of the assistant's turns from which the contents have more characters, or 0."""
    for index in range(len(messages) - 1, len(messages) // 2, -1):
        characters -= len(messages[index]["content"])
        if characters < 0 and messages[index]["role"] == "assistant" != messages[index - 1]["role"]:
            return index
    return 0


def _context(messages: list[Message], first: int) -> list[int]:
    """The earlier messages that a template looks for: the system's, and the user's last."""
    roles = [message["role"] for message in messages[:first]]
    leading = next((index for index, role in enumerate(roles) if role != "system"), first)
    return [*range(leading), *[index for index, role in enumerate(roles) if role == "user"][-1:]]


def _render_with_spans(
    template: ChatTemplate, chat: Chat, indices: Sequence[int]
) -> tuple[str, dict[int, Span]]:
    """The prompt's text with these messages, and the span of each one's content in it."""
    nonce, marked = new_nonce(), []
    for index in indices:
        content, sentinel = chat.messages[index]["content"], f"{nonce}{index:07d}"
        if stripped := content.strip():  # inside the whitespace that a template may trim
            content = content.replace(stripped, sentinel + stripped + sentinel, 1)
        marked.append(chat.messages[index] | {"content": content})
    pieces = re.split(nonce + r"(\d{7})", template.render(replace(chat, messages=marked)))
    spans, length = dict[int, Span](), 0
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        index = int(number)
        spans[index] = Span(spans[index].start if index in spans else length, length)
    return "".join(pieces[::2]), spans
