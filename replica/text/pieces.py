"""Tokenizes a long text piece by piece, into the tokens that it has as a whole.

A tokenizer needs over 100 bytes for each byte that it is given at once, and cannot be interrupted.
In pieces the memory is bounded, and a text that is too long is refused as soon as that is known.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import tokenizers

from replica.errors import ContextLengthError, TooLongError
from replica.protocol.requests import CONTEXT_LENGTH

MAX_RUN_BYTES = 2 << 20  # of text with no place to cut, which must be tokenized at once
_PIECE = 1 << 16  # characters
_WINDOW = 2048  # characters that are tokenized to find a cut
_MARGIN = 256  # at a window's ends, where its tokens may not be those of the whole text


class TokenLimit(NamedTuple):
    tokens: int
    param: str
    name: str = CONTEXT_LENGTH
    note: str = ""  # a sentence on why the limit is what it is

    def check(self, count: int) -> None:
        """`count` is a lower bound on the text's tokens."""
        if count > self.tokens:
            reason = f"{self.name} is {self.tokens} tokens, but {self.param} has at least {count}."
            raise ContextLengthError(reason + self.note, self.param, count, self.tokens)


class Piece(NamedTuple):
    """Its encoding begins with the end of the piece before, so that it is not a text's start."""

    encoding: tokenizers.Encoding
    start: int  # the offset in the text of the encoding's first character
    overlap: int  # leading tokens that belong to the piece before

    @property
    def ids(self) -> list[int]:
        return list(self.encoding.ids[self.overlap :])

    def span(self, index: int) -> tuple[int, int]:
        """The characters of the text that `ids[index]` stands for."""
        begin, end = self.encoding.token_to_chars(self.overlap + index)
        return self.start + begin, self.start + end


class _Cut(NamedTuple):
    offset: int
    start: int  # of the next Piece
    overlap: int


def encode_pieces(
    backend: tokenizers.Tokenizer,
    text: str,
    param: str,
    check: Callable[[int], None] | None = None,
    spans: bool = False,
) -> Iterator[Piece]:
    """Before more is tokenized, `check` is given a lower bound on the tokens, and may raise."""
    # The batch calls release the GIL.
    encode = backend.encode_batch if spans else backend.encode_batch_fast
    last, count = _Cut(0, 0, 0), 0
    while True:
        cut, first, run_tokens, run_bytes = None, last.offset + _PIECE, 0, 0
        for start in range(first, len(text) - _WINDOW, _WINDOW - 2 * _MARGIN):
            cut, tokens = _find_cut(backend, text, start)
            if cut:
                break
            run_tokens += tokens
            run_bytes += len(text[start : start + _WINDOW - 2 * _MARGIN].encode())
            if check:  # windows overlap, and their counts are not exact
                check(count + run_tokens // 2)
            if run_bytes > MAX_RUN_BYTES:
                reason = f"may have {MAX_RUN_BYTES} bytes in a row at most with no end of a word"
                raise TooLongError(f"{param} {reason}.", param)
        end = cut.offset if cut else len(text)
        (encoding,) = encode([text[last.start : end]], add_special_tokens=False)
        yield Piece(encoding, last.start, last.overlap)
        if cut is None:
            return
        count += len(encoding) - last.overlap
        last = cut
        if check:
            check(count)


def _find_cut(backend: tokenizers.Tokenizer, text: str, start: int) -> tuple[_Cut | None, int]:
    """A place in a window that no token can span, and the number of the window's tokens."""
    window = text[start : start + _WINDOW]
    (encoding,) = backend.encode_batch([window], add_special_tokens=False)
    ids, words, offsets = encoding.ids, encoding.word_ids, encoding.offsets
    for index in range(1, len(ids)):
        end = offsets[index - 1][1]
        if not _MARGIN <= end <= _WINDOW - _MARGIN or offsets[index][0] < end:
            continue
        left, right = window[end - 1], window[end]
        # How a run of spaces or digits is split may depend on its far end.
        if left.isspace() or (left.isalnum() and right.isalnum()):
            continue
        # SentencePiece vocabularies may not split words first, but their tokens end with a word.
        if words[index - 1] != words[index] or (left.isalnum() and right in " \n"):
            (before,) = backend.encode_batch_fast([window[:end]], add_special_tokens=False)
            if before.ids == ids[:index]:
                return _Cut(start + end, start, index), len(ids)
            break
    return None, len(ids)
