"""Says where other prompts are likely to diverge from a chat's.

A sliding window or a recurrent state can be resumed only where it was kept, and an engine that
sees only tokens would learn those places by missing first.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replica.errors import RequestError
from replica.memo import Memo
from replica.protocol.costs import TEMPLATE_TOKENS
from replica.protocol.token_ids import TokenIds, token_ids
from replica.text.messages import Chat, Message
from replica.text.template.chat_template import ChatTemplate

_OTHER_TEXT = "\x7f"  # which no real message begins with
_QUESTION: Message = {"role": "user", "content": _OTHER_TEXT}
_MAX_GENERATION_PROMPT = 32  # tokens
_MAX_MARKS = 4  # as many as Anthropic allows


class ReuseHints(NamedTuple):
    """Fields of a GenerationRequest."""

    branch_points: tuple[int, ...] = ()
    generation_prompt_tokens: int = 0
    ends_with_tool_result: bool = False


class HintFinder:
    """Thread-safe."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._header = token_ids()  # what opens an answer, and still does once it is history
        answer = {"role": "assistant", "content": _OTHER_TEXT}
        with suppress(RequestError):
            closed, asked, later = (
                template.encode_prompt(Chat(messages=messages, add_generation_prompt=prompts))
                for messages, prompts in (
                    ([_QUESTION], False),
                    ([_QUESTION], True),
                    ([_QUESTION, answer, _QUESTION], True),
                )
            )
            self._header = asked[_common_length(closed, asked) : _common_length(asked, later)]

    def find(self, chat: Chat, prompt: TokenIds, memo: Memo) -> ReuseHints:
        """`prompt` is the chat's."""
        points = set()
        for messages in _other_openings(chat):
            other = replace(chat, messages=messages, continue_final_message=False)
            with suppress(RequestError):
                points.add(_common_length(prompt, self._template.encode_prompt(other, None, memo)))
        return ReuseHints(
            branch_points=tuple(sorted(point for point in points if point > TEMPLATE_TOKENS)),
            generation_prompt_tokens=self._tokens_after_header(prompt),
            ends_with_tool_result=chat.messages[-1]["role"] == "tool",
        )

    def _tokens_after_header(self, prompt: TokenIds) -> int:
        """Such as an opening `<think>`, which a template leaves out when it drops the reasoning."""
        size = len(self._header)
        for count in range(min(_MAX_GENERATION_PROMPT, len(prompt) - size)):
            if prompt[len(prompt) - count - size : len(prompt) - count] == self._header:
                return count
        return 0


def _other_openings(chat: Chat) -> list[list[Message]]:
    """Conversations that part from this one.

    Each costs a rendering, so only the end of the system prompt is sought at every turn.
    """
    roles = [message["role"] for message in chat.messages]
    system = next((n for n, role in enumerate(roles) if role not in ("system", "developer")), 0)
    openings = [[*chat.messages[:system], _QUESTION]] if system or chat.tools else []
    if is_first_turn := "assistant" not in roles:
        if system and chat.tools:
            openings.append([{"role": "system", "content": _OTHER_TEXT}, _QUESTION])
        if len(roles) > system + 1:
            openings.append([*chat.messages[:-1], _QUESTION])
    for index, end in chat.inner_marks[:_MAX_MARKS]:
        if is_first_turn or index == len(roles) - 1:
            message = chat.messages[index]
            changed = message | {"content": message["content"][:end] + _OTHER_TEXT}
            openings.append([*chat.messages[:index], changed, _QUESTION])
    return openings


def _common_length(a: TokenIds, b: TokenIds) -> int:
    length = min(len(a), len(b))
    (differing,) = (np.asarray(a[:length]) != np.asarray(b[:length])).nonzero()
    return int(differing[0]) if len(differing) else length
