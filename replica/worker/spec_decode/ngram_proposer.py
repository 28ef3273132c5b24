"""Prompt lookup: guess that a sequence goes on as it did when it last said the same thing.

A draft is computed beside its sequence's next token, and is kept as far as the sampler picks the
same tokens. So drafts change how soon an answer comes, and never the answer.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

# The chance that a guess is right, by the length of the match behind it. Each sequence starts
# from these and learns its own, from every token, whether or not it was drafted.
_CHANCES = 0.0, 0.12, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85
_LONGEST = len(_CHANCES) - 1
_LEARNING = 0.15
_DRAFT_COST = 1.5  # in tokens of prefill: it also needs logits, and may be overrated

# The lengths of the n-grams that are indexed. On code and prose, longer ones add under 1%.
_ORDERS = 4, 2, 1
_TOKEN_BITS = 24
_MASKS = [(order, (1 << _TOKEN_BITS * order) - 1) for order in _ORDERS]
_ONE_BY_ONE = 32  # more new tokens than this are indexed at once, and nothing is learned from them


class NgramTable:
    """Where a sequence's last tokens stood before. A token costs the same at any length.

    A hash table gives the place where each n-gram last ended. An n-gram's hash is its tokens, read
    as one number, modulo the table's size. N-grams may collide, so each match is checked.
    """

    def __init__(self) -> None:
        self._tokens: Sequence[int] = ()
        self._length = 0  # of the tokens that are indexed
        self._capacity = 0  # tokens that the table has room for
        self._window = 0  # the longest n-gram at their end, as one number
        self._chances = list(_CHANCES)
        self._source = self._matched = 0  # the end of an earlier match, and its length

    def catch_up(self, tokens: Sequence[int]) -> None:
        """`tokens` begins with those of the last call."""
        self._tokens, length = tokens, len(tokens)
        if length > self._capacity:
            self._capacity, self._length = length + length // 4 + 1024, 0
            self._ends = np.zeros(len(_ORDERS) * self._capacity | 1, np.int32).data
        if length - self._length > _ONE_BY_ONE or not self._length:
            self._index_up_to(length - 1)
            self._index_next(searching=True)
        while self._length < length:
            matched = self._matched
            right = matched > 0 and tokens[self._source] == tokens[self._length]
            self._chances[matched] += _LEARNING * (right - self._chances[matched])
            self._source, self._matched = self._source + 1, min(matched + 1, _LONGEST)
            self._index_next(searching=not right)

    @property
    def next_chance(self) -> float:
        return self._chances[self._matched]

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """Yield tokens, each with the chance that it and all before it are right."""
        chance, period = 1.0, self._length - self._source
        for ahead in range(most if self._matched else 0):
            chance *= self._chances[min(self._matched + ahead, _LONGEST)]
            yield self._tokens[self._source + ahead % period], chance

    def _index_next(self, searching: bool) -> None:
        """Index the n-grams that end with the next token.

        If `searching`, follow the longest of them that was seen before, from where it last ended.
        """
        tokens, ends, length = self._tokens, self._ends, self._length + 1
        window = (self._window << _TOKEN_BITS | tokens[length - 1]) & _MASKS[0][1]
        self._length, self._window = length, window
        for order, mask in _MASKS:
            place = (window & mask) % len(ends)
            end, ends[place] = ends[place], length
            if searching and order <= end < length:
                matched, most = 0, min(end, _LONGEST)
                while matched < most and tokens[end - 1 - matched] == tokens[length - 1 - matched]:
                    matched += 1
                if matched >= order:
                    self._source, self._matched, searching = end, matched, False
        if searching:
            self._matched = 0

    def _index_up_to(self, length: int) -> None:
        """Index many tokens at once."""
        first, size, longest = self._length, len(self._ends), _ORDERS[0]
        known = np.array(self._tokens[max(0, first - longest) : length], np.int64)
        tokens = np.concatenate([np.zeros(max(0, longest - first), np.int64), known])
        numbers, places = np.zeros(length - first, np.int64), []
        for back in range(longest):
            numbers += (
                pow(2, _TOKEN_BITS * back, size) * tokens[longest - back : len(tokens) - back]
            )
            if back + 1 in _ORDERS:
                places.append(numbers % size)
        np.asarray(self._ends)[np.stack(places, 1)] = np.arange(first + 1, length + 1)[:, None]
        last = enumerate(reversed(tokens[-longest:].tolist()))
        self._length, self._window = length, sum(token << _TOKEN_BITS * n for n, token in last)


class NgramProposer:
    """Drafts for one step, for as long as that makes the step's tokens cheaper on average."""

    def __init__(self, fixed_cost: float, rows: int) -> None:
        """A step costs `fixed_cost` tokens of prefill, for reading the weights, and one a row."""
        self._cost, self._gain = fixed_cost + rows, float(rows)

    def draft(
        self,
        lookup: NgramTable,
        tokens: Sequence[int],
        most: int,
        unchecked: list[int] | None = None,
    ) -> list[int]:
        """While a step's tokens are awaited, `unchecked` is its draft, and they are guessed too."""
        lookup.catch_up(tokens)
        if not self.pays(lookup.next_chance):
            return []
        skipped = 0
        if unchecked is not None:
            expected = [token for token, _ in lookup.guesses(len(unchecked))]
            skipped = _accepted(unchecked[: len(expected)], expected)
        draft = []
        for token, chance in islice(lookup.guesses(skipped + most), skipped, None):
            if not self.pays(chance):
                break
            draft.append(token)
            self._cost, self._gain = self._cost + _DRAFT_COST, self._gain + chance
        return draft

    def pays(self, chance: float) -> bool:
        """Whether to draft a token with this chance. If not at 1, arithmetic bounds the step."""
        return chance * self._cost > _DRAFT_COST * self._gain


def _accepted(draft: Sequence[int], picks: Sequence[int]) -> int:
    """How many of the picks stand: each was made as if the draft before it were right."""
    return 1 + next((n for n, token in enumerate(draft) if token != picks[n]), len(draft))
