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
from typing import Any

import tokenizers

from replica.errors import TooLongError
from replica.memo import NO_MEMO, Memo
from replica.protocol.token_ids import TokenIds, token_ids
from replica.text.cuts import starts_of
from replica.text.pieces import PieceEncoder, TokenLimit, joined, marked_spans

MAX_ESCAPES = 1 << 18  # in one prompt
_MASK = "\x01"
_SCAN = 1 << 18  # characters for one search, which holds the GIL


def new_nonce() -> str:
    """Text that no request can guess. Digits pass through any template filter."""
    return f"{secrets.randbelow(10**30):030d}"


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, control: Collection[int]) -> None:
        added = backend.get_added_tokens_decoder()
        self._control = {token: added[token].content for token in control}
        self._encoder = PieceEncoder(backend, b"chat", marked=self._control)
        self._nonce = new_nonce()
        self._placeholder = re.compile(self._nonce + r"(\d{7})")
        texts = set(self._control.values())
        # A control token begun at the end could be completed by the template or the next message.
        self._control_pattern = starts_of(texts, unfinished=r"\Z")
        self._first_chars = {text[:1] for text in texts}
        self._max_length = max(map(len, texts), default=0)

        plain = tokenizers.Tokenizer.from_str(backend.to_str())
        plain.add_special_tokens([added[token] for token in control])
        plain.encode_special_tokens = True
        # Put before a segment from the middle of a prompt, so that it gets no leading space.
        self._anchor = f"<{self._nonce}>"
        plain.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])
        self._plain_encoder = PieceEncoder(plain, b"escaped")

    def escape_all(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        escapes, first_chars = 0, self._first_chars

        def escape(value: Any) -> Any:
            if isinstance(value, str):
                for char in first_chars:
                    if char in value:
                        return value if self._is_short_and_plain(value) else escape_text(value)
            elif isinstance(value, dict):
                return {escape(key): escape(item) for key, item in value.items()}
            elif isinstance(value, list | tuple):
                return [*map(escape, value)]
            return value

        def escape_text(text: str) -> str:
            nonlocal escapes
            offsets = set()
            for offset in self._control_offsets(text):
                offsets.add(offset)
                if escapes + len(offsets) > MAX_ESCAPES:
                    reason = f"messages may spell special tokens {MAX_ESCAPES} times at most."
                    raise TooLongError(reason, "messages")
            escapes += len(offsets)
            pieces, start = [], 0
            for offset in sorted(offsets):
                pieces.append(f"{text[start:offset]}{self._nonce}{ord(text[offset]):07d}")
                start = offset + 1
            return "".join(pieces) + text[start:]

        return escape(value)

    def _is_short_and_plain(self, text: str) -> bool:
        """Most texts are, and this is quicker than `_control_offsets`."""
        search = self._control_pattern.search
        return not (len(text) > _SCAN or search(text) or search(text.rstrip()[-self._max_length :]))

    def _control_offsets(self, text: str) -> Iterator[int]:
        pattern = self._control_pattern
        for start in range(0, len(text), _SCAN):
            end = start + _SCAN + self._max_length
            while match := pattern.search(text, start, end):
                if pattern.match(text, match.start()):  # a search takes `end` for the text's
                    yield match.start()
                start = match.start() + 1
        end = len(text.rstrip())  # where the text ends if the template trims it
        tail = range(max(0, end - self._max_length), end)
        yield from (offset for offset in tail if pattern.match(text, offset, end))

    def restored_length(self, rendered: str) -> int:
        """The characters of a rendered template, with one for each placeholder."""
        return len(rendered) - rendered.count(self._nonce) * (len(self._nonce) + 6)

    def encode(
        self, rendered: str, limit: TokenLimit | None = None, memo: Memo = NO_MEMO
    ) -> TokenIds:
        """Tokenize a rendered template whose inputs were escaped. See `Tokenizer.encode_prompt`."""
        # Both have one character for each placeholder, so their offsets are the same.
        masked, masks = self._placeholder.subn(_MASK, rendered)
        text = self._placeholder.sub(lambda m: chr(int(m[1])), rendered) if masks else rendered

        def check_masked(count: int) -> None:
            if limit:  # a mask breaks up the token that it falls in
                limit.check(max(count - 4 * masks, count // 3))

        pieces = [*self._encoder.pieces(masked, "messages", check_masked, memo)]
        ids = joined(pieces)
        if not masks and all(piece.is_literal for piece in pieces):
            return ids
        spans = marked_spans(pieces)
        spans[len(ids)] = len(text), len(text)

        tokens, copied = token_ids(), 0  # `tokens` stands for `ids[:copied]`
        # The segment since the last real control token starts at this token and this character.
        first, start, forged = 0, 0, False
        for index, (begin, end) in spans.items():
            if index < len(ids) and masked[begin:end].strip() != self._control[ids[index]].strip():
                forged = True  # other text, which the tokenizer's normalizer turned into this token
                continue
            if forged or (masks and masked[start:begin] != text[start:begin]):
                tokens += ids[copied:first]
                tokens += self._encode_as_text(
                    text[start:begin], start > 0, len(tokens), limit, memo
                )
                copied = index
            first, start, forged = index + 1, end, False
        return tokens + ids[copied:]

    def _encode_as_text(
        self, segment: str, anchored: bool, tokens_before: int, limit: TokenLimit | None, memo: Memo
    ) -> TokenIds:
        def check(count: int) -> None:
            if limit:
                limit.check(tokens_before + count - anchored)

        text = self._anchor + segment if anchored else segment
        return self._plain_encoder.encode(text, "messages", check, memo)[anchored:]
