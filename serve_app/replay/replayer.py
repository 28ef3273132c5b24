"""Records an answer's tokens, and puts them in place of the template's in the prompts that follow.

Only the spelling changes. A turn is left as the template wrote it if the client has edited it, if
the template hides a part of it, or if the prompt before it is no longer the one that it answered.
"""

import asyncio
import hashlib
from bisect import bisect_left
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from replica.errors import RequestError
from replica.memo import Memo
from replica.protocol.namespace import CacheNamespace
from replica.protocol.token_ids import TokenIds, token_ids
from replica.text.chat import ChatRenderer
from replica.text.formats.probes import PROBE_TOOLS
from replica.text.messages import Chat, Message
from replica.text.output_processor import Choice, OutputProcessor
from replica.text.tokenizer import Tokenizer
from serve_app.http.errors import log_unexpected
from serve_app.replay.keys import TurnKeys
from serve_app.replay.memory import TurnMemory
from serve_app.replay.store import GeneratedTurn

_ID = "a1b2c3d4"  # with one more character, as long as Mistral's templates require


@dataclass(frozen=True)
class Replay:
    """A prompt with its earlier turns replayed, and what is needed to record its answer."""

    tokens: TokenIds
    # Where each replayed turn ends, and the tokens that the prompt has gained up to there.
    shifts: list[tuple[int, int]]
    keys: TurnKeys
    in_use: list[bytes]  # the keys of the turns that the template spells otherwise
    index: int | None  # of the answer among the messages. None: it will not be a turn of its own.


class _Shape(NamedTuple):
    calls: int  # 2 stands for any number above 1
    next_role: str


class Replayer:
    """Thread-safe."""

    def __init__(
        self, chats: ChatRenderer, tokenizer: Tokenizer, ends: Collection[int | None]
    ) -> None:
        """`ends`: the model's and the tokenizer's end tokens."""
        self.memory, self._tokenizer = TurnMemory(), tokenizer
        self._control = chats.template.formats.control_tokens
        self._tags = chats.template.formats.tag_ids.values()
        self._spellings = chats.template.formats.tool_format.spellings
        question = Chat(messages=[{"role": "user", "content": "a"}], tools=PROBE_TOOLS)
        with suppress(RequestError):
            ends = [*ends, *chats.render(question).stop_tokens]
        self._ends = self._control.intersection(ends)  # so no text can spell one
        shapes = _Shape(0, "user"), _Shape(0, "system"), _Shape(1, "tool"), _Shape(2, "tool")
        self._shapes = {shape for shape in shapes if self._is_closed(chats, shape)}

    def replay(
        self, chat: Chat, rendered: TokenIds, namespace: CacheNamespace, room: int, memo: Memo
    ) -> Replay:
        """Nothing is replayed if that would take the prompt past `room` tokens."""
        keys = TurnKeys(chat, namespace)
        found = self.memory.find(list(keys.earlier))
        turns = sorted((turn, key) for key, turn in found.items() if turn)
        ends = np.flatnonzero(np.isin(rendered, [*self._ends])).tolist() if turns else []
        tokens, shifts, in_use = token_ids(), list[tuple[int, int]](), list[bytes]()
        digest, hashed = hashlib.sha256(), 0
        at = 0  # `tokens` stands for `rendered[:at]`
        for turn, key in turns:
            begin = at + turn.start - len(tokens)
            if begin < at or not ends or begin > ends[-1]:
                continue
            end = ends[bisect_left(ends, begin)]
            # Not a copy: after an edit, every turn may seem to start inside one long message.
            view = memoryview(rendered)[begin:end]
            if view.nbytes == len(turn.tokens) and bytes(view) == turn.tokens:
                continue
            tokens += rendered[at:begin]
            digest.update(tokens[hashed:])
            at, hashed = begin, len(tokens)
            number = keys.earlier[key]
            if digest.digest() != turn.prefix or _shape(chat, number) not in self._shapes:
                continue
            if keys.calls(chat.messages[number]) != turn.calls:
                continue
            written = bytes(view)
            compare = partial(self._is_same_turn, chat.messages[number], written, turn)
            compared = b"%b %d %d %b%b" % (key, turn.opening, len(written), written, turn.tokens)
            if memo.get(b"same turn", compared, compare) == (True,):
                tokens.frombytes(turn.tokens)
                at = end
                shifts.append((len(tokens), len(tokens) - at))
                in_use.append(key)
        if len(tokens) + len(rendered) - at > room:
            shifts = []
        is_new_turn = chat.add_generation_prompt and not chat.continue_final_message
        index = len(chat.messages) if is_new_turn else None
        return Replay(tokens + rendered[at:] if shifts else rendered, shifts, keys, in_use, index)

    async def remember(
        self, replay: Replay, output: OutputProcessor, call_id: Callable[[int, int], str]
    ) -> None:
        """Keep a finished answer's choices. A fault here must not cost the user that answer."""
        if replay.index is None:
            return
        if replay.keys.earlier or any(c.finish_reason == "tool_calls" for c in output.choices):
            try:
                if turns := await asyncio.to_thread(self._record, replay, output, call_id):
                    await self.memory.add(turns, replay.in_use)
            except Exception as error:
                log_unexpected(error)

    def _record(
        self, replay: Replay, output: OutputProcessor, call_id: Callable[[int, int], str]
    ) -> dict[bytes, GeneratedTurn]:
        """The choices of a finished answer that a later prompt could replay, by their keys."""
        prompt, turns = replay.tokens, {}
        start = next((i for i in range(len(prompt), 0, -1) if prompt[i - 1] in self._control), 0)
        prefix = hashlib.sha256(prompt[:start]).digest()
        for number, choice in enumerate(output.choices):
            calls = [
                {"id": call_id(number, n), "function": call._asdict()}
                for n, call in enumerate(choice.tool_calls)
            ]
            texts = {"reasoning_content": choice.reasoning_content, "content": choice.text}
            key = replay.keys.key(replay.index or 0, turn := texts | {"tool_calls": calls})
            if key and (generated := self._generated(choice, output)):
                tokens = (prompt[start:] + token_ids(generated)).tobytes()
                turns[key] = GeneratedTurn(
                    start, prefix, replay.keys.calls(turn), len(prompt) - start, tokens
                )
        return turns

    def _generated(self, choice: Choice, output: OutputProcessor) -> list[int]:
        """A choice's tokens before its end token, or none if it was cut short."""
        whole = choice.finish_reason == ("tool_calls" if choice.tool_calls else "stop")
        tokens = choice.token_ids
        if not whole or choice.stop_string:
            return []
        if tokens[-1] in self._ends:
            tokens = tokens[:-1]
        elif tokens[-1] in output.request.sampling.stop_token_ids or not self._closes_calls(tokens):
            return []
        return [] if self._ends.intersection(tokens) else tokens

    def _closes_calls(self, tokens: list[int]) -> bool:
        """An answer that was stopped after its only call allowed may have begun the next."""
        endings = (_without_spaces(form.call_end + form.list_end) for form in self._spellings)
        return _without_spaces(self._tokenizer.decode(tokens[-64:])).endswith(tuple(endings))

    def _is_same_turn(self, message: Message, written: bytes, turn: GeneratedTurn) -> tuple[bool]:
        """Whether the template has written all of this turn and no more, and only spelled it anew.

        Control tokens that the model made up were hidden from its client, and must not come back.
        """
        shown, generated = token_ids(written), token_ids(turn.tokens)
        text = _without_spaces(self._tokenizer.decode(shown))
        parts = message["content"], message.get("reasoning_content") or ""
        return (
            text.startswith(_without_spaces(self._tokenizer.decode(generated[: turn.opening])))
            and all(_without_spaces(part) in text for part in parts)
            and self._control.intersection(generated) <= {*shown, *self._tags},
        )

    def _is_closed(self, chats: ChatRenderer, shape: _Shape) -> bool:
        """Whether the template closes such a turn with one end token, and shows no call's id."""
        ids = [f"{_ID}{number}" for number in range(shape.calls)]
        function = {"name": "probe", "arguments": '{"a": "Answer"}'}
        turn: Message = {"role": "assistant", "content": "Answer"}
        after: list[Message] = [{"role": shape.next_role, "content": "After"}]
        if ids:
            turn |= {"content": "", "tool_calls": [{"id": i, "function": function} for i in ids]}
            after = [{"role": "tool", "content": "After", "tool_call_id": i} for i in ids]
        try:
            messages = [{"role": "user", "content": "a"}, turn, *after]
            tokens = chats.template.encode(Chat(messages=messages, tools=PROBE_TOOLS))
        except RequestError:
            return False
        ends = [index for index, token in enumerate(tokens) if token in self._ends]
        for begin, end in zip([0, *ends], ends, strict=False):
            if "Answer" in (text := self._tokenizer.decode(tokens[begin:end])):
                whole = text.count("Answer") == max(1, shape.calls)
                return whole and "After" not in text and _ID not in text
        return False


def _shape(chat: Chat, index: int) -> _Shape:
    turn, after = chat.messages[index], chat.messages[index + 1 : index + 2]
    return _Shape(min(len(turn.get("tool_calls") or ()), 2), after[0]["role"] if after else "")


def _without_spaces(text: str) -> str:
    return text.translate(dict.fromkeys(b" \t\r\n"))
