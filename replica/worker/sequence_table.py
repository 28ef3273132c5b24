"""The state of every running sequence, in arrays that persist between steps.

A sequence's row is its slot. Rows are written on admission, and a step reads and advances them
for the whole batch at once. What only some sequences have is kept in dictionaries by slot.
"""

import mmap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replica.errors import SetupError
from replica.protocol.steps import NewRequestData
from replica.worker.sample.penalties import LogitEdits
from replica.worker.spec_decode.ngram_proposer import NgramTable
from warmroute_kernels.interface import PAGE

if TYPE_CHECKING:
    from llguidance import LLMatcher

Integers: TypeAlias = NDArray[np.int64]

NO_LOGPROBS = -1


class SequenceTable:
    def __init__(self, slots: int, max_length: int, block_size: int, vocab: int) -> None:
        self._block_pages, self._vocab = block_size // PAGE, vocab
        self.tokens = _lazy_zeros(slots, max_length + 1)
        self.pages = _lazy_zeros(slots, -(-max_length // block_size) * self._block_pages)

        self.length = np.zeros(slots, np.int64)  # of the tokens that the host knows
        self.page_count = np.zeros(slots, np.int64)
        self.prompt_length = np.zeros(slots, np.int64)
        self.position = np.zeros(slots, np.int64)  # of the next token to compute
        self.shared = np.zeros(slots, np.int64)  # tokens in shared blocks, which are never written
        self.logprobs = np.zeros(slots, np.int64)  # alternatives to list, or NO_LOGPROBS
        self.filters = np.zeros((slots, 4))  # temperature, top-k, top-p and min-p
        self.seeds = np.zeros((slots, 2), np.uint64)  # the request's seed, and the choice

        self.prompt_logprobs: dict[int, int] = {}
        self.embeds: dict[int, NDArray[np.float32]] = {}
        self.edits: dict[int, LogitEdits] = {}
        self.grammars: dict[int, tuple[LLMatcher, Sequence[int]]] = {}  # with the stop tokens
        self.lookups: dict[int, NgramTable] = defaultdict(NgramTable)

    def admit(self, new: NewRequestData, matcher: "LLMatcher | None" = None) -> None:
        slot, sampling, length = new.slot, new.sampling, len(new.tokens)
        self.release(slot)
        self.tokens[slot, :length] = new.tokens
        self.length[slot], self.prompt_length[slot] = length, new.prompt_length
        self.position[slot], self.shared[slot] = new.num_computed_tokens, new.num_shared_tokens
        self.logprobs[slot] = NO_LOGPROBS if sampling.logprobs is None else sampling.logprobs
        top_k = min(sampling.top_k or self._vocab, self._vocab)
        self.filters[slot] = sampling.temperature, top_k, sampling.top_p, sampling.min_p
        self.seeds[slot] = sampling.seed, new.choice
        if sampling.prompt_logprobs is not None:
            self.prompt_logprobs[slot] = sampling.prompt_logprobs
        if new.embeds:
            self.embeds[slot] = np.frombuffer(new.embeds, np.float32).reshape(new.prompt_length, -1)
        if LogitEdits.needed_for(sampling):
            prompt = self.tokens[slot, : 0 if new.embeds else new.prompt_length]
            self.edits[slot] = LogitEdits(sampling, prompt, new.tokens[new.prompt_length :])
        if matcher is not None:
            self.grammars[slot] = matcher, sampling.stop_token_ids

    def release(self, slot: int) -> None:
        for held in self.prompt_logprobs, self.embeds, self.edits, self.grammars, self.lookups:
            held.pop(slot, None)

    def fork(self, forks: Sequence[tuple[int, int, int]]) -> None:
        """Copy beams, each with another last token. A child may take any parent's slot.

        Beams have no penalties, grammar or draft, and are past their prompts.
        """
        children, parents, tokens = np.array(forks).T
        for rows, used in (self.tokens, self.length), (self.pages, self.page_count):
            width = used[parents].max()
            rows[children, :width] = rows[parents, :width]
        counts = self.length, self.page_count, self.prompt_length, self.position, self.shared
        for column in *counts, self.logprobs, self.filters, self.seeds:
            column[children] = column[parents]
        self.tokens[children, self.length[children] - 1] = tokens
        for child in children.tolist():
            self.release(child)

    def set_blocks(self, slot: int, index: int, blocks: Sequence[int]) -> None:
        """Replace a block table from its `index`th block on."""
        each = self._block_pages
        pages = [block * each + page for block in blocks for page in range(each)]
        self.page_count[slot] = end = index * each + len(pages)
        self.pages[slot, index * each : end] = pages

    def append(self, slots: Integers, offsets: Integers, tokens: Integers) -> None:
        """Add sampled tokens. `offsets` numbers each sequence's from 0."""
        self.tokens[slots, self.length[slots] + offsets] = tokens
        np.add.at(self.length, slots, 1)
        # An accepted draft token has been computed. A rejected one is written over later.
        np.add.at(self.position, slots, np.sign(offsets))
        if self.edits or self.grammars:
            for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
                if slot in self.edits:
                    self.edits[slot].append(token)
                if slot in self.grammars:
                    self.grammars[slot][0].consume_token(token)


def _lazy_zeros(rows: int, width: int) -> NDArray[np.int32]:
    """An array that takes up memory only where it is written.

    NumPy's own would get huge pages, and each row's first token would cost 2 MiB.
    """
    try:
        memory = mmap.mmap(-1, 4 * rows * width, mmap.MAP_PRIVATE)
    except OSError as error:
        raise SetupError(f"lower max_model_len or max_num_seqs: {error.strerror}") from None
    with suppress(AttributeError, OSError):  # on a system with no transparent huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int32).reshape(rows, width)
