"""The key of an assistant's turn, which is the same however a client spells that turn.

It covers the id of the conversation's latest tool call. Only the client that got that answer knows
the id, so nobody else can read a turn or plant one. A chat with no calls has no keys.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from replica.protocol.namespace import CacheNamespace
from replica.text.messages import Chat, Message

_CALL_ID = re.compile(r"call_[0-9a-f]{24}")  # as `RenderedPrompt.call_id` makes them


class TurnKeys:
    def __init__(self, chat: Chat, namespace: CacheNamespace) -> None:
        self._chat, self._namespace, self._call_id = chat, namespace, ""
        functions = (tool["function"] for tool in (*chat.tools, *chat.loaded_tools))
        self._parameters = {f["name"]: f.get("parameters") or {} for f in functions}
        self.earlier = dict(self._earlier())  # the messages' indices, by key

    def _earlier(self) -> Iterator[tuple[bytes, int]]:
        for index, message in enumerate(self._chat.messages):
            if message["role"] == "assistant" and (key := self.key(index, message)):
                self._call_id = self._latest_call_id(message)
                yield key, index

    def key(self, index: int, turn: Message) -> bytes | None:
        """Call it for the chat's turns in order, and then for any answers to it."""
        if not (call_id := self._latest_call_id(turn)):
            return None
        texts = [(turn.get(name) or "").strip() for name in ("reasoning_content", "content")]
        return _digest([*self._namespace, call_id, index, texts])

    def calls(self, turn: Message) -> bytes:
        """A digest of a turn's calls. It is costly, and few turns need it, so it is in no key."""
        functions = (call["function"] for call in turn.get("tool_calls") or ())
        return _digest([(f["name"], self._arguments(f["name"], f["arguments"])) for f in functions])

    def _latest_call_id(self, turn: Message) -> str:
        call_id: str = (turn.get("tool_calls") or [{}])[0].get("id") or ""
        return call_id if _CALL_ID.fullmatch(call_id) else self._call_id

    def _arguments(self, name: str, given: Any) -> str:
        """Without what clients change: JavaScript writes 1.0 as 1, and some fill defaults in."""
        text: str = given if isinstance(given, str) else json.dumps(given)
        try:
            arguments = json.loads(text, parse_float=_number, strict=False)
            properties = self._parameters.get(name, {}).get("properties")
            if isinstance(arguments, dict) and isinstance(properties, dict):
                arguments = {
                    key: value
                    for key, value in arguments.items()
                    if not _is_default(value, properties.get(key))
                }
            return json.dumps(arguments, sort_keys=True)
        except (ValueError, RecursionError):
            return text


def _digest(meaning: list[Any]) -> bytes:
    return hashlib.blake2b(ascii(meaning).encode(), digest_size=16).digest()


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _is_default(value: Any, schema: Any) -> bool:
    default = schema.get("default", ...) if isinstance(schema, dict) else ...
    return type(default) is type(value) and bool(default == value)
