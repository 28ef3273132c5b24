"""Keeps user text from being tokenized as the control tokens that frame a chat's turns.

Before the template sees a message, the first character of anything that looks like a control token
is replaced by a placeholder that users cannot guess. The rendered text is tokenized as usual, with
a mask for each of them. Then each segment between real control tokens that holds one is restored,
and tokenized again with control tokens switched off. Other prompts get exactly the tokens that
transformers gives.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

import tokenizers

from replica.errors import TooLongError
from replica.text.pieces import TokenLimit, encode_pieces

MAX_ESCAPES = 1 << 18  # in one prompt
_MASK = "\x01"
_SCAN = 1 << 18  # characters for one search, which holds the GIL


def new_nonce() -> str:
    """Text that no request can guess. Digits pass through any template filter."""
    return f"{secrets.randbelow(10**30):030d}"


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, control: Collection[int]) -> None:
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self._control = {token: added[token].content for token in control}
        self._nonce = new_nonce()
        self._placeholder = re.compile(self._nonce + r"(\d{7})")
        texts = set(self._control.values())
        self._control_pattern = re.compile(_any_of(sorted(texts)) if texts else "(?!)")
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
        escapes = 0

        def escape(value: Any) -> Any:
            nonlocal escapes
            if isinstance(value, dict):
                return {escape(key): escape(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [*map(escape, value)]
            if not isinstance(value, str) or not any(char in value for char in self._first_chars):
                return value
            offsets = set()
            for offset in self._control_offsets(value):
                offsets.add(offset)
                if escapes + len(offsets) > MAX_ESCAPES:
                    reason = f"messages may spell special tokens {MAX_ESCAPES} times at most."
                    raise TooLongError(reason, "messages")
            escapes += len(offsets)
            pieces, start = [], 0
            for offset in sorted(offsets):
                pieces.append(f"{value[start:offset]}{self._nonce}{ord(value[offset]):07d}")
                start = offset + 1
            return "".join(pieces) + value[start:]

        return escape(value)

    def _control_offsets(self, text: str) -> Iterator[int]:
        for start in range(0, len(text), _SCAN):
            end = start + _SCAN + self._max_length
            while match := self._control_pattern.search(text, start, end):
                yield match.start()
                start = match.start() + 1
        # A control token begun at the end could be completed by the template or the next message.
        for end in {len(text), len(text.rstrip())}:
            tail = range(max(0, end - self._max_length), end)
            yield from (offset for offset in tail if text[offset:end] in self._control_prefixes)

    def restored_length(self, rendered: str) -> int:
        """The characters of a rendered template, with one for each placeholder."""
        return len(rendered) - rendered.count(self._nonce) * (len(self._nonce) + 6)

    def encode(self, rendered: str, limit: TokenLimit | None = None) -> list[int]:
        """Tokenize a rendered template whose inputs were escaped. See `Tokenizer.encode`."""
        # Both have one character for each placeholder, so their offsets are the same.
        masked, masks = self._placeholder.subn(_MASK, rendered)
        text = self._placeholder.sub(lambda match: chr(int(match[1])), rendered)

        def check_masked(count: int) -> None:
            if limit:  # a mask breaks up the token that it falls in
                limit.check(max(count - 4 * masks, count // 3))

        ids: list[int] = []
        controls: list[tuple[int, int, int]] = []  # the index in `ids`, and the span in the text
        for piece in encode_pieces(self._backend, masked, "messages", check_masked, spans=True):
            new = piece.ids
            found = [index for index, token in enumerate(new) if token in self._control]
            controls += ((len(ids) + index, *piece.span(index)) for index in found)
            ids += new

        tokens: list[int] = []
        # The segment since the last real control token starts at this token and this character.
        first, start, forged = 0, 0, False
        for index, begin, end in [*controls, (len(ids), len(text), len(text))]:
            if index < len(ids) and masked[begin:end].strip() != self._control[ids[index]].strip():
                forged = True  # other text, which the tokenizer's normalizer turned into this token
                continue
            if forged or (masks and masked[start:begin] != text[start:begin]):
                tokens += self._encode_as_text(text[start:begin], start > 0, len(tokens), limit)
            else:
                tokens += ids[first:index]
            tokens += ids[index : index + 1]
            first, start, forged = index + 1, end, False
        return tokens

    def _encode_as_text(
        self, segment: str, anchored: bool, tokens_before: int, limit: TokenLimit | None
    ) -> list[int]:
        def check(count: int) -> None:
            if limit:
                limit.check(tokens_before + count - anchored)

        ids: list[int] = []
        text = self._anchor + segment if anchored else segment
        for piece in encode_pieces(self._plain, text, "messages", check):
            ids += piece.ids
        return ids[1:] if anchored else ids


def _any_of(texts: list[str]) -> str:
    """A pattern for the start of any of these sorted texts.

    It is a trie, since `a|b|c` would try each of a thousand special tokens at every `<`.
    """
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group])
        for first, group in groupby(texts, lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
