"""Tokenizes a long text piece by piece, into the tokens that it has as a whole.

A tokenizer needs over 100 bytes for each byte that it is given at once, and cannot be interrupted.
In pieces the memory is bounded, and a text that is too long is refused as soon as that is known.

Pieces are also what is remembered. A cut depends only on the text since the one before, and most
are at the tokens that frame a chat's turns. So a chat that has grown, or that has been edited
anywhere, consists mostly of the pieces that it had.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import tokenizers

from replica.errors import ContextLengthError, TooLongError
from replica.memo import NO_MEMO, Memo
from replica.protocol.requests import CONTEXT_LENGTH
from replica.protocol.token_ids import TokenIds, token_ids
from replica.text import cuts

MAX_RUN_BYTES = 2 << 20  # of text with no place to cut, which must be tokenized at once
_MIN_PIECE = 2048  # characters, after which a piece ends with the next delimiter
_LONG_PIECE = 8192  # characters, after which it ends at any place that allows it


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
    """Its text begins with the end of the piece before, so that it is not a text's start."""

    text: str
    start: int  # its offset in the whole text
    overlap: int  # leading tokens that belong to the piece before
    ids: TokenIds  # with those
    marks: "array[int]"  # three numbers for each marked token: its index, and its span in `text`
    is_literal: bool  # each of those is written as it is, and not made by a normalizer


class _Cut(NamedTuple):
    offset: int
    start: int  # of the next Piece
    overlap: int

    @classmethod
    def after(cls, delimiter: re.Match[str]) -> "_Cut":
        return cls(delimiter.end(), delimiter.start(), 1)


class PieceEncoder:
    """Thread-safe."""

    def __init__(
        self, backend: tokenizers.Tokenizer, name: bytes, marked: Mapping[int, str] | None = None
    ) -> None:
        """`name` sets its results apart in a memo. `marked` are tokens whose spans are wanted."""
        self._backend, self._name, self._marked = backend, name, marked or {}

    def encode(
        self,
        text: str,
        param: str,
        check: Callable[[int], None] | None = None,
        memo: Memo = NO_MEMO,
    ) -> TokenIds:
        return joined(self.pieces(text, param, check, memo))

    def pieces(
        self,
        text: str,
        param: str,
        check: Callable[[int], None] | None = None,
        memo: Memo = NO_MEMO,
    ) -> Iterator[Piece]:
        """Before more is tokenized, `check` is given a lower bound on the tokens, and may raise."""
        last, count = _Cut(0, 0, 0), 0

        def check_more(tokens: int) -> None:
            if check:
                check(count + tokens)

        while True:
            cut = self._next_cut(text, last.offset, param, check_more, memo)
            part = text[last.start : cut.offset if cut else None]
            ids, marks, is_literal = memo.get(
                self._name, part.encode(), partial(self._tokenize, part)
            )
            yield Piece(part, last.start, last.overlap, ids, marks, is_literal)
            if cut is None:
                return
            count += len(ids) - last.overlap
            last = cut
            check_more(0)

    def starts(self, piece: Piece) -> list[int]:
        """The offset in the whole text at which each of a piece's own tokens begins."""
        (encoding,) = self._backend.encode_batch([piece.text], add_special_tokens=False)
        return [piece.start + start for start, _ in encoding.offsets[piece.overlap :]]

    @cached_property
    def _delimiters(self) -> re.Pattern[str]:
        return cuts.delimiter_pattern(self._backend)

    @cached_property
    def _added(self) -> frozenset[int]:
        return frozenset(self._backend.get_added_tokens_decoder())

    def _next_cut(
        self, text: str, last: int, param: str, check_more: Callable[[int], None], memo: Memo
    ) -> _Cut | None:
        if len(text) - last <= _MIN_PIECE:
            return None
        end = last + _LONG_PIECE
        found = self._delimiters.search(text, last + _MIN_PIECE, end)
        if not found and end < len(text):
            # A long message starts a piece, so that its own cuts do not depend on what precedes it.
            found = max(self._delimiters.finditer(text, last, end), key=re.Match.end, default=None)
        if found:
            return _Cut.after(found)
        stride, run_tokens, run_bytes = cuts.WINDOW - 2 * cuts.MARGIN, 0, 0
        for start in range(end, len(text) - cuts.WINDOW, stride):
            if found := self._delimiters.search(text, start, start + cuts.WINDOW):
                return _Cut.after(found)
            window = text[start : start + cuts.WINDOW]
            search = partial(cuts.cut_window, self._backend, self._added, window)
            offset, tokens = memo.get(self._name + b" cut", window.encode(), search)
            if offset:
                return _Cut(start + offset, start, tokens)
            run_tokens += tokens
            run_bytes += len(window[:stride].encode())
            check_more(run_tokens // 3)  # windows overlap by half, and their counts are not exact
            if run_bytes > MAX_RUN_BYTES:
                reason = f"may have {MAX_RUN_BYTES} bytes in a row at most with no end of a word"
                raise TooLongError(f"{param} {reason}.", param)
        return None

    def _tokenize(self, text: str) -> "tuple[TokenIds, array[int], bool]":
        # The batch calls release the GIL.
        encode = self._backend.encode_batch if self._marked else self._backend.encode_batch_fast
        (encoding,) = encode([text], add_special_tokens=False)
        ids, marks, is_literal = encoding.ids, array("I"), True
        if self._marked:
            for index in [index for index, token in enumerate(ids) if token in self._marked]:
                begin, end = encoding.token_to_chars(index)
                marks.extend((index, begin, end))
                is_literal &= text[begin:end].strip() == self._marked[ids[index]].strip()
        return token_ids(ids), marks, is_literal


def joined(pieces: Iterable[Piece]) -> TokenIds:
    ids = token_ids()
    for piece in pieces:
        ids += piece.ids[piece.overlap :]
    return ids


def marked_spans(pieces: Iterable[Piece]) -> dict[int, tuple[int, int]]:
    """The characters of the whole text that each marked token stands for, by its index."""
    spans, count = dict[int, tuple[int, int]](), 0
    for piece in pieces:
        first, numbers = count - piece.overlap, iter(piece.marks)
        for index, begin, end in zip(numbers, numbers, numbers, strict=True):
            if index >= piece.overlap:
                spans[first + index] = piece.start + begin, piece.start + end
            elif index == piece.overlap - 1 and count - 1 in spans:
                # A delimiter may take the spaces after it, which only this piece has.
                spans[count - 1] = spans[count - 1][0], piece.start + end
        count = first + len(piece.ids)
    return spans
