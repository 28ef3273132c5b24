"""Keeps user text from being tokenized as the control tokens that frame a chat's turns.

Before the template sees a message, the first character of anything that looks like a control token
is replaced by a placeholder that users cannot guess. The rendered text is tokenized as usual. Then
each segment between real control tokens that holds a placeholder is restored, and tokenized again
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
        self._placeholder = re.compile(self._nonce + r"(\d{7})")
        texts = set(self._control.values())
        self._control_pattern = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._control_prefixes = {text[:end] for text in texts for end in range(1, len(text))}
        self._first_chars = {text[:1] for text in texts}
        self._max_length = max(map(len, texts), default=0)

        self._plain = tokenizers.Tokenizer.from_str(backend.to_str())
        self._plain.add_special_tokens([added[token] for token in control])
        self._plain.encode_special_tokens = True
        # Put before a segment from the middle of a prompt, so that it gets no leading space.
        self._anchor = f"<{self._nonce}>"
        self._plain.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])

    def escape_all(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        if isinstance(value, dict):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self.escape_all, value)]
        return self._escape(value) if isinstance(value, str) else value

    def _escape(self, text: str) -> str:
        if not any(char in text for char in self._first_chars):
            return text
        offsets, start = set(), 0
        while match := self._control_pattern.search(text, start):
            offsets.add(match.start())
            start = match.start() + 1
        # A control token begun at the end could be completed by the template or the next message.
        for end in len(text), len(text.rstrip()):
            tail = range(max(0, end - self._max_length), end)
            offsets.update(offset for offset in tail if text[offset:end] in self._control_prefixes)
        pieces, start = [], 0
        for offset in sorted(offsets):
            pieces.append(f"{text[start:offset]}{self._nonce}{ord(text[offset]):07d}")
            start = offset + 1
        return "".join(pieces) + text[start:]

    def encode(self, rendered: str) -> list[int]:
        """Tokenize a rendered template whose inputs were escaped."""
        (encoding,) = self._backend.encode_batch([rendered], add_special_tokens=False)
        ids = encoding.ids
        tokens: list[int] = []
        # The segment since the last real control token starts at this token and this character.
        first_token, start, forged = 0, 0, False
        for index in [index for index, token in enumerate(ids) if token in self._control]:
            begin, end = encoding.token_to_chars(index)
            if rendered[begin:end].strip() != self._control[ids[index]].strip():
                forged = True  # other text, which the tokenizer's normalizer turned into this token
                continue
            tokens += self._encode_segment(
                rendered[start:begin], ids[first_token:index], start, forged
            )
            tokens.append(ids[index])
            first_token, start, forged = index + 1, end, False
        return tokens + self._encode_segment(rendered[start:], ids[first_token:], start, forged)

    def _encode_segment(self, text: str, ids: list[int], start: int, forged: bool) -> list[int]:
        """A segment's tokens: `ids`, unless it has escaped text or a forged control token."""
        if not forged and self._nonce not in text:
            return ids
        text = self._placeholder.sub(lambda match: chr(int(match[1])), text)
        anchored = self._anchor + text if start else text
        (encoding,) = self._plain.encode_batch_fast([anchored], add_special_tokens=False)
        return list(encoding.ids[1:] if start else encoding.ids)
