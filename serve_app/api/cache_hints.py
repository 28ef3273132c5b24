"""The vendors' cache controls: how long to keep a prefix, and which requests are one session."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any, Literal, NamedTuple

from replica.errors import RequestError
from replica.protocol.requests import GenerationRequest, RetainedPrefix
from replica.text.messages import Chat, Message
from replica.text.template.chat_template import ChatTemplate
from replica.text.template.escaping import new_nonce
from replica.text.tokenizer import Tokenizer

_RETENTION_S = {"in_memory": 5 * 60, "24h": 24 * 3600}
_TTL_S = {"30m": 30 * 60, "12h": 12 * 3600}
_SESSION_HEADERS = (
    "x-claude-code-session-id",
    "x-session-affinity",
    "x-session-id",
    "session-id",
    "session_id",
    "thread-id",
)
_SLACK_TOKENS = 8  # for what closes a message, and since tokens may not spell the text exactly


class CacheMark(NamedTuple):
    """Asks that the prompt be kept, up to the end of a message, of the tools, or of all of it."""

    upto: int | Literal["tools", "all"]  # an index in the Chat's messages
    seconds: float


def openai_marks(content: Mapping[str, Any]) -> list[CacheMark]:
    """From the fields that a chat's or a response's body does not declare. No value is an error."""
    retention, options = content.get("prompt_cache_retention"), content.get("prompt_cache_options")
    seconds = _RETENTION_S.get(retention, 0) if isinstance(retention, str) else 0
    if isinstance(options, Mapping):
        ttl = options.get("ttl")
        known = isinstance(ttl, str) and ttl in _TTL_S
        seconds = max(seconds, _TTL_S[options["ttl"] if known else "30m"])
    return [CacheMark("all", seconds)] if seconds else []


def with_retention(
    request: GenerationRequest,
    marks: Sequence[CacheMark],
    chat: Chat,
    kept: list[int] | None,
    template: ChatTemplate,
    tokenizer: Tokenizer,
) -> GenerationRequest:
    """`chat` has the messages of the prompt, and `kept` their numbers before truncation."""
    if not (marks and request.hashes):
        return request
    last = len(chat.messages) - 1
    # By the last message that they cover. A mark adds nothing to a later one that lasts as long.
    lifetimes, longest_s = dict[int, float](), 0.0
    for index, seconds in sorted(((_index(m, last, kept), m.seconds) for m in marks), reverse=True):
        if seconds > longest_s:
            lifetimes[index] = longest_s = seconds
    inner = [index for index in lifetimes if index < last]
    ends, length = (
        _end_tokens(request.prompt, chat, inner, template, tokenizer),
        len(request.prompt),
    )
    retention = (RetainedPrefix(ends.get(n, length), seconds) for n, seconds in lifetimes.items())
    # A mark with no later one says that other prompts will go on differently from there.
    branches = (end - _SLACK_TOKENS for index, end in ends.items() if index >= 0)
    branch_points = *request.branch_points, *branches
    return replace(request, retention=tuple(retention), branch_points=branch_points)


def with_session(
    request: GenerationRequest, headers: Mapping[str, str], content: Mapping[str, Any]
) -> GenerationRequest:
    """`content` is the request's body. The names in `headers` are in lower case."""
    names = content.get("prompt_cache_key"), *map(headers.get, _SESSION_HEADERS)
    name = next((name for name in names if name and isinstance(name, str)), None)
    if name is None:
        return request
    salted = request.namespace.key + name.encode(errors="surrogatepass")
    session = hashlib.blake2b(salted, digest_size=8, person=b"session").digest()
    return replace(request, session=session)


def _index(mark: CacheMark, last: int, kept: list[int] | None) -> int:
    """The last of the prompt's messages that a mark covers, or -1."""
    if isinstance(mark.upto, str):
        return last if mark.upto == "all" else -1
    return min(mark.upto, last) if kept is None else bisect_right(kept, mark.upto) - 1


def _end_tokens(
    prompt: Sequence[int],
    chat: Chat,
    indices: Iterable[int],
    template: ChatTemplate,
    tokenizer: Tokenizer,
) -> dict[int, int]:
    """How many of the prompt's tokens cover each of these messages, where that is found."""
    offsets = _end_offsets(template, chat, indices)
    needed = max(offsets.values(), default=0)
    sizes = map(len, map(tokenizer.token_bytes, prompt))
    starts = list(takewhile(needed.__gt__, accumulate(sizes, initial=0)))  # in bytes
    return {
        index: min(len(prompt), bisect_left(starts, offset) + _SLACK_TOKENS)
        for index, offset in offsets.items()
    }


def _end_offsets(template: ChatTemplate, chat: Chat, indices: Iterable[int]) -> dict[int, int]:
    """How many bytes of the prompt it takes to cover each of these messages, where that is found.

    The template is rendered again with sentinels, which costs far less than tokenizing does.
    """
    nonce, messages = new_nonce(), list(chat.messages)
    placed = [index for index in indices if _place(messages, index, f"{nonce}{index + 1:07d}")]
    if not placed:
        return {}
    try:
        text = template.render(replace(chat, messages=messages))
    except RequestError:
        return {}
    pieces = re.split(nonce + r"(\d{7})", text)
    ends = accumulate(len(piece.encode(errors="surrogatepass")) for piece in pieces[::2])
    return {int(number) - 1: end for number, end in zip(pieces[1::2], ends, strict=False)}


def _place(messages: list[Message], index: int, sentinel: str) -> bool:
    """Put a sentinel at the end of a user's or a tool's message, or at the start of the next such.

    A template may write tools after a system message, and calls after an assistant's text.
    """
    for at in range(max(0, index), len(messages)):
        if messages[at]["role"] in ("user", "tool"):
            content = messages[at]["content"]
            content = content + sentinel if at == index else sentinel + content
            messages[at] = messages[at] | {"content": content}
            return True
    return False
