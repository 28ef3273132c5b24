"""`truncation: "auto"`: drops a conversation's oldest turns, so that the rest fits the context.

Each new cut changes the prompt's start, and so costs its cache hit. The cut must therefore stay put
while the conversation grows, though nothing is remembered between requests. Every possible cut has
an offset from the conversation's start, which later turns do not change. Of the cuts that leave the
context at least half full, the one taken is at the roundest offset in binary.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from replica.errors import TooLongError
from replica.memo import NO_MEMO, Memo
from replica.protocol.token_ids import TokenIds
from replica.text.messages import Message
from replica.text.pieces import TokenLimit
from replica.text.template.tool_results import Pairing
from replica.text.tokenizer import Tokenizer

_FRAMING_TOKENS = 6  # about what a template puts around a message
_FRAMING_CHARACTERS = 24
_SHRINK = 0.75, 0.5, 0.25, 0.0  # the estimate is lowered by these, each time that it proves wrong


class Truncated(NamedTuple):
    kept: list[int] | None  # the messages' indices. None: all
    tokens: TokenIds


class _Cut(NamedTuple):
    start: int  # of the messages that are kept
    question: int | None  # for a cut within a tool loop, the user's message that began it
    roundness: int


def answer_room(max_length: int, max_tokens: int | None) -> int:
    """The tokens to leave free for the answer. A `max_tokens` that never fits is only a ceiling."""
    if max_tokens and max_tokens < max_length:
        return max_tokens
    return max(1, min(max_length // 8, 8192))


def truncate(
    messages: list[Message],
    budget: int,
    encode: Callable[[list[Message]], TokenIds],
    tokenizer: Tokenizer,
    shows_reasoning: bool,
    memo: Memo = NO_MEMO,
) -> Truncated:
    """Fit a prompt into `budget` tokens, or else return the shortest one that can be made."""
    cuts = _cuts(messages)
    if not cuts:
        return Truncated(None, encode(messages))
    with suppress(TooLongError):
        if len(tokens := encode(messages)) <= budget:
            return Truncated(None, tokens)

    roles = [message["role"] for message in messages]
    last_question = max((i for i, role in enumerate(roles) if role == "user"), default=-1)

    def estimate(index: int) -> int:
        # Templates show reasoning only since the user last spoke.
        text = _text(messages[index], shows_reasoning and index > last_question)
        try:
            tokens = tokenizer.encode_prompt(text, False, TokenLimit(budget, "messages"), memo)
        except TooLongError:
            return budget + 1
        return len(tokens) + _FRAMING_TOKENS

    pinned = _instructions(roles, estimate, budget // 4)

    def render(cut: _Cut) -> Truncated:
        before = pinned if cut.question is None else pinned | {cut.question}
        kept = [i for i in range(len(messages)) if i >= cut.start or i in before]
        return Truncated(kept, encode([messages[index] for index in kept]))

    shortest = render(cuts[-1])
    if (spare := budget - len(shortest.tokens)) <= 0:
        return shortest
    sizes = _sizes(cuts, len(messages), pinned, estimate, spare)
    room = spare + sizes[cuts[-1]]
    for shrink in _SHRINK:
        fitting = [cut for cut, size in sizes.items() if size <= room]
        if not fitting:
            break
        half_full = [cut for cut in fitting if sizes[cut] >= room // 2]
        cut = max(half_full, key=lambda c: c.roundness) if half_full else min(fitting)
        if cut == cuts[-1]:
            break
        with suppress(TooLongError):
            if len((result := render(cut)).tokens) <= budget:
                return result
        room = int(sizes[cut] * shrink)
    return shortest


def _cuts(messages: list[Message]) -> list[_Cut]:
    """Where the kept messages may start: at a user's message, or at a step of a tool loop."""
    turn_of = Pairing(messages).turn_of
    # For each message, the earliest call that is answered there or later.
    calls = (turn_of.get(index, index) for index in reversed(range(len(messages))))
    earliest = [*accumulate(calls, min)][::-1]
    cuts: list[_Cut] = []
    question, previous_role, offset, previous_offset = None, None, 0, 0
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "system":
            continue
        is_step = role == "assistant" and previous_role == "tool"
        if previous_role and (role == "user" or is_step) and earliest[index] == index:
            # The highest power of two with a multiple between the cut before and this one.
            roundness = (offset ^ previous_offset).bit_length()
            cuts.append(_Cut(index, question if is_step else None, roundness))
            previous_offset = offset
        question, previous_role = index if role == "user" else question, role
        offset += len(_text(message, False)) + _FRAMING_CHARACTERS
    return cuts


def _instructions(roles: list[str], estimate: Callable[[int], int], allowance: int) -> set[int]:
    """The system messages to keep: the leading ones, and the others unless they are too long."""
    system = [index for index, role in enumerate(roles) if role == "system"]
    leading = sum(index == number for number, index in enumerate(system))
    too_long = any(total > allowance for total in accumulate(map(estimate, system[leading:])))
    return set(system[:leading] if too_long else system)


def _sizes(
    cuts: list[_Cut], end: int, pinned: set[int], estimate: Callable[[int], int], spare: int
) -> dict[_Cut, int]:
    """The estimated tokens that each cut keeps, from the last back to where `spare` is used up."""
    sizes: dict[_Cut, int] = {}
    known: dict[int | None, int] = {None: 0}
    total = 0
    for cut in reversed(cuts):
        for index in (cut.question, *range(cut.start, end)):
            if index is not None and index not in known:
                known[index] = 0 if index in pinned else estimate(index)
            if index != cut.question:
                total += known[index]
            if sizes and total > sizes[cuts[-1]] + spare:
                return sizes
        sizes[cut], end = total + known[cut.question], cut.start
    return sizes


def _text(message: Message, with_reasoning: bool) -> str:
    """Roughly what a template writes of a message."""
    parts = [message["content"]]
    if with_reasoning:
        parts.append(message.get("reasoning_content") or "")
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        parts.append(f'\n{{"name": "{name}", "arguments": {arguments}}}\n')
    return "".join(parts)
