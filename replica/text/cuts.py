"""Finds places to cut a text, so that its pieces have the tokens that it has as a whole."""

import re
from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import NamedTuple

import tokenizers

WINDOW = 1024  # characters that are tokenized to find a cut
MARGIN = 256  # at a window's ends, where its tokens may not be those of the whole text
_MAX_DELIMITER = 64  # characters. `starts_of` recurses for each.
_SETTLED = 4  # ordinary tokens in a row, after which a window has left any run of added ones


class WindowCut(NamedTuple):
    offset: int  # 0: the window has no place to cut
    tokens: int  # before the cut, or else in all of the window


def delimiter_pattern(backend: tokenizers.Tokenizer) -> re.Pattern[str]:
    """Matches the added tokens that are read as such wherever they stand.

    A tokenizer first splits a text at the leftmost and longest of its added tokens that are not
    normalized, and then reads each part alone. So these are the ones that no other can overlap.
    """
    added = [t for t in backend.get_added_tokens_decoder().values() if not t.normalized]
    texts = sorted(token.content for token in added)
    inner = {char for text in texts for char in text[1:]}
    extended = {text for text, following in pairwise(texts) if following.startswith(text)}
    return starts_of(
        token.content
        for token in added
        if len(token.content) <= _MAX_DELIMITER
        and token.content == token.content.strip()
        and not (token.single_word or token.content[0] in inner or token.content in extended)
        and not (token.special and backend.encode_special_tokens)
    )


def cut_window(backend: tokenizers.Tokenizer, added: frozenset[int], window: str) -> WindowCut:
    """A place that no token can span, for a text with no delimiter near."""
    (encoding,) = backend.encode_batch([window], add_special_tokens=False)
    ids, words, offsets = encoding.ids, encoding.word_ids, encoding.offsets
    # How a run of added tokens is split, such as of several spaces each, depends on its start.
    ends = range(_SETTLED, len(ids))
    first = next((n for n in ends if added.isdisjoint(ids[n - _SETTLED : n])), len(ids))
    for index in range(first, len(ids)):
        end = offsets[index - 1][1]
        if not MARGIN <= end <= WINDOW - MARGIN or offsets[index][0] < end:
            continue
        left, right = window[end - 1], window[end]
        # How a run of spaces or digits is split may depend on its far end.
        if left.isspace() or (left.isalnum() and right.isalnum()):
            continue
        # SentencePiece vocabularies may not split words first, but their tokens end with a word.
        if words[index - 1] != words[index] or (left.isalnum() and right in " \n"):
            (before,) = backend.encode_batch_fast([window[:end]], add_special_tokens=False)
            if before.ids == ids[:index]:
                return WindowCut(end, index)
            break
    return WindowCut(0, len(ids))


def starts_of(texts: Iterable[str], unfinished: str = "") -> re.Pattern[str]:
    """Matches the shortest of these texts at a place.

    If the pattern `unfinished` is given, so does the start of one that it follows.
    """

    def trie(rests: list[str], otherwise: str) -> str:
        """`a|b|c` would try each of a thousand special tokens at every `<`."""
        if not rests[0]:
            return ""
        branches = [
            re.escape(first) + trie([rest[1:] for rest in group], unfinished)
            for first, group in groupby(rests, lambda rest: rest[0])
        ]
        branches += [otherwise] if otherwise else []
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    ordered = sorted(texts)
    return re.compile(trie(ordered, "") if ordered else "(?!)")
