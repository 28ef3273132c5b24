"""N-gram speculation (prompt lookup): propose what followed a sequence's last tokens before.

A draft is computed in the same step as its sequence's next token, and is accepted as far as the
sampler chooses the same tokens. So drafts change how soon the output comes, and never the output.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

# The probability that a draft token is accepted, by the length of the match behind it. Each
# sequence starts from these and learns its own, from every token, whether or not it was drafted.
_PRIOR_ACCEPTANCE = 0.0, 0.12, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85
_MAX_MATCH = len(_PRIOR_ACCEPTANCE) - 1
_LEARNING_RATE = 0.15
_DRAFT_COST = 1.5  # in prefill tokens: a draft token also needs logits, and may be overrated

# The lengths of the n-grams that are indexed. On code and prose, longer ones add under 1%.
_ORDERS = 4, 2, 1
_TOKEN_BITS = 24
_MASKS = [(order, (1 << _TOKEN_BITS * order) - 1) for order in _ORDERS]
_MAX_INCREMENTAL = 32  # more new tokens than this are indexed in bulk, with no learning


class NgramTable:
    """Finds an earlier occurrence of a sequence's last tokens, in constant time for each token.

    A hash table gives the position where each n-gram last ended. An n-gram's hash is its tokens,
    read as one number, modulo the table's size. N-grams may collide, so each match is checked.
    """

    def __init__(self) -> None:
        self._tokens: Sequence[int] = ()
        self._num_indexed = 0
        self._capacity = 0  # tokens that the table has room for
        self._window = 0  # the last indexed n-gram of the longest order, as one number
        self._acceptance = list(_PRIOR_ACCEPTANCE)
        self._match_end = 0  # of the earlier occurrence. A draft is copied from here on.
        self._match_length = 0

    def update(self, tokens: Sequence[int]) -> None:
        """Index the new tokens. `tokens` must begin with those of the last call."""
        self._tokens, length = tokens, len(tokens)
        if length > self._capacity:
            self._capacity = length + length // 4 + 1024
            self._num_indexed = 0
            self._ends = np.zeros(len(_ORDERS) * self._capacity | 1, np.int32).data
        if length - self._num_indexed > _MAX_INCREMENTAL or not self._num_indexed:
            self._index_up_to(length - 1)
            self._index_next(searching=True)
        while self._num_indexed < length:
            matched = self._match_length
            correct = matched > 0 and tokens[self._match_end] == tokens[self._num_indexed]
            self._acceptance[matched] += _LEARNING_RATE * (correct - self._acceptance[matched])
            self._match_end += 1
            self._match_length = min(matched + 1, _MAX_MATCH)
            self._index_next(searching=not correct)

    @property
    def next_probability(self) -> float:
        """The probability that the first predicted token is accepted."""
        return self._acceptance[self._match_length]

    def predict(self, max_tokens: int) -> Iterator[tuple[int, float]]:
        """Yield tokens, each with the probability that it and all before it are accepted."""
        probability, period = 1.0, self._num_indexed - self._match_end
        for offset in range(max_tokens if self._match_length else 0):
            probability *= self._acceptance[min(self._match_length + offset, _MAX_MATCH)]
            yield self._tokens[self._match_end + offset % period], probability

    def _index_next(self, searching: bool) -> None:
        """Index the n-grams that end with the next token.

        If `searching`, follow the longest of them that was seen before, from where it last ended.
        """
        tokens, ends, length = self._tokens, self._ends, self._num_indexed + 1
        window = (self._window << _TOKEN_BITS | tokens[length - 1]) & _MASKS[0][1]
        self._num_indexed, self._window = length, window
        for order, mask in _MASKS:
            bucket = (window & mask) % len(ends)
            end, ends[bucket] = ends[bucket], length
            if searching and order <= end < length:
                matched, limit = 0, min(end, _MAX_MATCH)
                while matched < limit and tokens[end - 1 - matched] == tokens[length - 1 - matched]:
                    matched += 1
                if matched >= order:
                    self._match_end, self._match_length = end, matched
                    searching = False
        if searching:
            self._match_length = 0

    def _index_up_to(self, length: int) -> None:
        """Index the tokens up to `length` in bulk, without searching for a match."""
        first, size, longest = self._num_indexed, len(self._ends), _ORDERS[0]
        known = np.array(self._tokens[max(0, first - longest) : length], np.int64)
        tokens = np.concatenate([np.zeros(max(0, longest - first), np.int64), known])
        hashes, buckets = np.zeros(length - first, np.int64), []
        for back in range(longest):
            weight = pow(2, _TOKEN_BITS * back, size)
            hashes += weight * tokens[longest - back : len(tokens) - back]
            if back + 1 in _ORDERS:
                buckets.append(hashes % size)
        np.asarray(self._ends)[np.stack(buckets, 1)] = np.arange(first + 1, length + 1)[:, None]
        last = enumerate(reversed(tokens[-longest:].tolist()))
        self._window = sum(token << _TOKEN_BITS * n for n, token in last)
        self._num_indexed = length


class NgramProposer:
    """Proposes one step's drafts, for as long as they lower its expected cost per token."""

    def __init__(self, fixed_cost: float, num_tokens: int) -> None:
        """Costs are in prefill tokens: `fixed_cost` to read the weights, and 1 for each token."""
        self._cost = fixed_cost + num_tokens
        self._expected_tokens = float(num_tokens)

    def propose(
        self,
        ngrams: NgramTable,
        tokens: Sequence[int],
        max_tokens: int,
        pending_draft: list[int] | None = None,
    ) -> list[int]:
        """Return a draft of up to `max_tokens` tokens.

        `pending_draft` is the sequence's draft in the previous step, if that step's output is still
        pending. That output is then predicted too, and the new draft begins after it.
        """
        ngrams.update(tokens)
        if not self.is_worth_drafting(ngrams.next_probability):
            return []
        num_pending = 0
        if pending_draft is not None:
            expected = [token for token, _ in ngrams.predict(len(pending_draft))]
            num_pending = _num_output_tokens(pending_draft[: len(expected)], expected)
        predictions = ngrams.predict(num_pending + max_tokens)
        draft = []
        for token, probability in islice(predictions, num_pending, None):
            if not self.is_worth_drafting(probability):
                break
            draft.append(token)
            self._cost += _DRAFT_COST
            self._expected_tokens += probability
        return draft

    def is_worth_drafting(self, probability: float) -> bool:
        """Decide by a token's acceptance probability. False even at 1 in a compute-bound step."""
        return probability * self._cost > _DRAFT_COST * self._expected_tokens


def _num_output_tokens(draft: Sequence[int], sampled: Sequence[int]) -> int:
    """How many tokens a step outputs: the accepted prefix of its draft, and one more."""
    return 1 + next((n for n, token in enumerate(draft) if token != sampled[n]), len(draft))
