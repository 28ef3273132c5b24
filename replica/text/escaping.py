"""Keeps what users write from being read as the tokens that frame a chat's turns.

Before the template sees a message, the first character of anything that looks like a control
token is swapped for a marker that users cannot guess. The rendered text is tokenized as usual.
Then each stretch between real control tokens that holds a marker is restored, and tokenized again
with control tokens switched off. Other prompts get exactly the tokens that transformers gives.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any

import tokenizers


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, control: Collection[int]) -> None:
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self._control = {token: added[token].content for token in control}
        self._nonce = f"{secrets.randbelow(10**30):030d}"  # digits pass through any template filter
        self._marker = re.compile(self._nonce + r"(\d{7})")
        texts = set(self._control.values())
        self._whole = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._beginnings = {text[:end] for text in texts for end in range(1, len(text))}
        self._initials = {text[:1] for text in texts}
        self._longest = max(map(len, texts), default=0)

        self._plain = tokenizers.Tokenizer.from_str(backend.to_str())
        self._plain.add_special_tokens([added[token] for token in control])
        self._plain.encode_special_tokens = True
        # Put before a stretch from the middle, which must not get a text's opening space.
        self._anchor = f"<{self._nonce}>"
        self._plain.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])

    def escape_all(self, value: Any) -> Any:
        """Escape every text in a JSON value, keys included."""
        if isinstance(value, dict):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self.escape_all, value)]
        return self._escape(value) if isinstance(value, str) else value

    def _escape(self, text: str) -> str:
        if not any(initial in text for initial in self._initials):
            return text
        places, start = set(), 0
        while match := self._whole.search(text, start):
            places.add(match.start())
            start = match.start() + 1
        # The template might put the rest of a control token, or the next message, after this one.
        for end in len(text), len(text.rstrip()):
            tail = range(max(0, end - self._longest), end)
            places.update(place for place in tail if text[place:end] in self._beginnings)
        pieces, start = [], 0
        for place in sorted(places):
            pieces.append(f"{text[start:place]}{self._nonce}{ord(text[place]):07d}")
            start = place + 1
        return "".join(pieces) + text[start:]

    def encode(self, rendered: str) -> list[int]:
        (encoding,) = self._backend.encode_batch([rendered], add_special_tokens=False)
        ids = encoding.ids
        tokens: list[int] = []
        first, start, forged = 0, 0, False  # the stretch since the last real control token
        for index in [index for index, token in enumerate(ids) if token in self._control]:
            begin, end = encoding.token_to_chars(index)
            if rendered[begin:end].strip() != self._control[ids[index]].strip():
                forged = True  # other text, which the tokenizer's normalizer turned into this token
                continue
            tokens += self._stretch(rendered[start:begin], ids[first:index], start, forged)
            tokens.append(ids[index])
            first, start, forged = index + 1, end, False
        return tokens + self._stretch(rendered[start:], ids[first:], start, forged)

    def _stretch(self, text: str, ids: list[int], start: int, forged: bool) -> list[int]:
        if not forged and self._nonce not in text:
            return ids
        text = self._marker.sub(lambda match: chr(int(match[1])), text)
        anchored = self._anchor + text if start else text
        (encoding,) = self._plain.encode_batch_fast([anchored], add_special_tokens=False)
        return list(encoding.ids[1:] if start else encoding.ids)
