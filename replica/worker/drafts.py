"""Prompt lookup: guess that a sequence goes on as it did when it last said the same thing.

A draft is computed beside its sequence's next token, and is kept as far as the sampler picks the
same tokens. So drafts change how soon an answer comes, and never the answer.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

# The chance that a guess is right, by the length of the match behind it. Each sequence starts
# from these and learns its own, from every token, whether or not it was drafted.
_CHANCES = 0.0, 0.12, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85
_LONGEST = len(_CHANCES) - 1
_LEARNING = 0.15
_DRAFT_COST = 1.5  # in tokens of prefill: it also needs logits, and may be overrated


class Lookup:
    """Tokens are held as characters, because `str.rfind` needs no index to be fast."""

    def __init__(self) -> None:
        self._text, self._chances = "", list(_CHANCES)
        self._source = self._matched = 0  # the end of an earlier match, and its length

    def catch_up(self, tokens: Sequence[int]) -> None:
        new = "".join(map(chr, tokens[len(self._text) :]))
        if len(new) > 4 * _LONGEST or not self._text:
            self._text += new
            self._search()
            return
        for character in new:
            right = self._matched > 0 and self._text[self._source] == character
            self._chances[self._matched] += _LEARNING * (right - self._chances[self._matched])
            self._text += character
            if right:
                self._source, self._matched = self._source + 1, min(self._matched + 1, _LONGEST)
            else:
                self._search()

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """Yield tokens, each with the chance that it and all before it are right."""
        chance, period = 1.0, len(self._text) - self._source
        for ahead in range(most if self._matched else 0):
            chance *= self._chances[min(self._matched + ahead, _LONGEST)]
            yield ord(self._text[self._source + ahead % period]), chance

    def _search(self) -> None:
        """Find the latest of the longest matches. A longer one never ends after a shorter one."""
        text, self._source, self._matched = self._text, len(self._text) - 1, 0
        for length in range(1, _LONGEST + 1):
            if (start := text.rfind(text[-length:], 0, self._source)) < 0:
                return
            self._source, self._matched = start + length, length


class Drafter:
    """Drafts for one step, for as long as that makes the step's tokens cheaper on average."""

    def __init__(self, fixed_cost: float, rows: int) -> None:
        """A step costs `fixed_cost` tokens of prefill, for reading the weights, and one a row."""
        self._cost, self._gain = fixed_cost + rows, float(rows)

    def draft(
        self, lookup: Lookup, tokens: Sequence[int], most: int, unchecked: list[int] | None = None
    ) -> list[int]:
        """While a step's tokens are awaited, `unchecked` is its draft, and they are guessed too."""
        if not self._pays(1.0):  # the step is bound by arithmetic
            return []
        lookup.catch_up(tokens)
        skipped = 0
        if unchecked is not None:
            expected = [token for token, _ in lookup.guesses(len(unchecked))]
            skipped = accepted(unchecked[: len(expected)], expected)
        draft = []
        for token, chance in islice(lookup.guesses(skipped + most), skipped, None):
            if not self._pays(chance):
                break
            draft.append(token)
            self._cost, self._gain = self._cost + _DRAFT_COST, self._gain + chance
        return draft

    def _pays(self, chance: float) -> bool:
        return chance * self._cost > _DRAFT_COST * self._gain


def accepted(draft: Sequence[int], picks: Sequence[int]) -> int:
    """How many of the picks stand: each was made as if the draft before it were right."""
    return 1 + next((n for n, token in enumerate(draft) if token != picks[n]), len(draft))
