"""The vendors' cache controls: how long to keep a prefix, and which requests are one session."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from replica.protocol.requests import GenerationRequest
from replica.text.chat_template import ChatTemplate
from replica.text.messages import Chat
from replica.text.tokenizer import Tokenizer


class CacheMark(NamedTuple):
    """Asks that the prompt be kept, up to the end of a message, of the tools, or of all of it."""

    upto: int | Literal["tools", "all"]  # an index in the Chat's messages
    seconds: float


def openai_marks(content: Mapping[str, Any]) -> list[CacheMark]:
    """From the fields that a chat's or a response's body does not declare."""
    return []


def with_retention(
    request: GenerationRequest,
    marks: Sequence[CacheMark],
    chat: Chat,
    kept: list[int] | None,
    template: ChatTemplate,
    tokenizer: Tokenizer,
) -> GenerationRequest:
    """`chat` has the messages of the prompt, and `kept` their numbers before truncation."""
    return request


def with_session(
    request: GenerationRequest, headers: Mapping[str, str], content: Mapping[str, Any]
) -> GenerationRequest:
    """`content` is the request's body."""
    return request
