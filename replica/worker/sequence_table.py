"""The state of every running sequence, in arrays that persist between steps.

This is what vLLM calls the persistent batch. A sequence's row is its slot. A row is written when
its sequence is added, and a step reads and advances the whole batch's rows at once. State that only
some sequences have is kept in dictionaries by slot.
"""

import mmap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from replica.errors import SetupError
from replica.protocol.steps import NewRequestData
from replica.worker.sample.penalties import LogitEdits, dense_bias, has_dense_bias
from replica.worker.spec_decode.ngram_proposer import NgramTable
from warmroute_kernels.interface import PAGE_SIZE

if TYPE_CHECKING:
    from llguidance import LLMatcher

Integers: TypeAlias = NDArray[np.int64]

NO_LOGPROBS = -1


class GrammarState(NamedTuple):
    matcher: "LLMatcher"
    stop_token_ids: Sequence[int]


class SequenceTable:
    def __init__(
        self,
        num_slots: int,
        max_length: int,
        block_size: int,
        vocab_size: int,
        window_groups: int = 0,
        window: int = 0,
        state_blocks: int = 0,
    ) -> None:
        self._pages_per_block, self._vocab_size = block_size // PAGE_SIZE, vocab_size
        max_blocks = -(-max_length // block_size)
        self.tokens = _lazy_zeros(num_slots, max_length + 1)
        # Block tables, with each block expanded to its pages, which are the kernels' unit.
        self.page_tables = _lazy_zeros(num_slots, max_blocks * self._pages_per_block)
        # The same for the KV groups with a window: [slots, pages, groups]. Entries that have left
        # the window are stale.
        self.window, width = window, self.page_tables.shape[1]
        self.window_tables = np.zeros((num_slots, width, 0), np.int32)
        if window_groups:
            rows = _lazy_zeros(num_slots, width * window_groups)
            self.window_tables = rows.reshape(num_slots, width, window_groups)
        self.state_pages = np.zeros((num_slots, state_blocks * self._pages_per_block), np.int32)

        self.num_tokens = np.zeros(num_slots, np.int64)  # without those pending on the device
        self.num_pages = np.zeros(num_slots, np.int64)
        self.num_window_pages = np.zeros(num_slots, np.int64)
        self.prompt_length = np.zeros(num_slots, np.int64)
        self.num_computed_tokens = np.zeros(num_slots, np.int64)
        self.num_shared_tokens = np.zeros(num_slots, np.int64)  # in blocks that are never written
        self.num_logprobs = np.zeros(num_slots, np.int64)  # alternatives to list, or NO_LOGPROBS
        self.adapter_slots = np.zeros(num_slots, np.int64)
        self.filters = np.zeros((num_slots, 4))  # temperature, top-k, top-p and min-p
        self.seeds = np.zeros((num_slots, 2), np.uint64)  # the request's seed, and the choice

        self.num_prompt_logprobs: dict[int, int] = {}
        self.prompt_embeds: dict[int, NDArray[np.float32]] = {}  # each prompt's last rows
        self.dense_biases: dict[int, NDArray[np.float32]] = {}  # equal ones are one array
        self._shared_biases = WeakValueDictionary[bytes, NDArray[np.float32]]()
        self.logit_edits: dict[int, LogitEdits] = {}
        self.grammars: dict[int, GrammarState] = {}
        self.ngram_tables: dict[int, NgramTable] = defaultdict(NgramTable)

    def add_request(self, request: NewRequestData, matcher: "LLMatcher | None" = None) -> None:
        """Write a new sequence into its slot."""
        slot, sampling, prompt_length = request.slot, request.sampling, request.prompt_length
        self.free(slot)
        self.num_tokens[slot] = num_tokens = len(request.tokens)
        self.tokens[slot, :num_tokens] = request.tokens
        self.prompt_length[slot] = prompt_length
        self.num_computed_tokens[slot] = request.num_computed_tokens
        self.num_shared_tokens[slot] = request.num_shared_tokens
        self.num_logprobs[slot] = NO_LOGPROBS if sampling.logprobs is None else sampling.logprobs
        self.adapter_slots[slot] = request.adapter_slot
        top_k = min(sampling.top_k or self._vocab_size, self._vocab_size)
        self.filters[slot] = sampling.temperature, top_k, sampling.top_p, sampling.min_p
        self.seeds[slot] = sampling.seed, request.choice
        if sampling.prompt_logprobs is not None:
            self.num_prompt_logprobs[slot] = sampling.prompt_logprobs
        if request.embeds:
            embeds = np.frombuffer(request.embeds, np.float32)
            rows = max(1, prompt_length - request.num_computed_tokens)
            self.prompt_embeds[slot] = embeds.reshape(rows, -1)
        if has_dense_bias(sampling):
            packed = sampling.logit_bias
            if (bias := self._shared_biases.get(packed)) is None:
                bias = self._shared_biases[packed] = dense_bias(packed, self._vocab_size)
            self.dense_biases[slot] = bias
        if LogitEdits.needed_for(sampling):
            # A prompt of embeddings has no tokens to penalize.
            prompt = self.tokens[slot, : 0 if request.embeds else prompt_length]
            self.logit_edits[slot] = LogitEdits(sampling, prompt, request.tokens[prompt_length:])
        if matcher is not None:
            self.grammars[slot] = GrammarState(matcher, sampling.stop_token_ids)

    def free(self, slot: int) -> None:
        """Drop a slot's optional state. Its rows are overwritten by the next sequence."""
        self.num_prompt_logprobs.pop(slot, None)
        self.prompt_embeds.pop(slot, None)
        self.dense_biases.pop(slot, None)
        self.logit_edits.pop(slot, None)
        self.grammars.pop(slot, None)
        self.ngram_tables.pop(slot, None)

    def fork(self, forks: Sequence[tuple[int, int, int]]) -> None:
        """Copy beams, and replace each copy's last token. A child may take any parent's slot.

        Only the arrays are copied: beams have no penalties, grammar or draft, and are past their
        prompts.
        """
        children, parents, last_tokens = np.array(forks).T
        for matrix, lengths in (
            (self.tokens, self.num_tokens),
            (self.page_tables, self.num_pages),
            (self.window_tables, self.num_window_pages),
        ):
            width = lengths[parents].max()
            matrix[children, :width] = matrix[parents, :width]
        for array in (
            self.num_tokens,
            self.num_pages,
            self.num_window_pages,
            self.prompt_length,
            self.num_computed_tokens,
            self.num_shared_tokens,
            self.num_logprobs,
            self.adapter_slots,
            self.filters,
            self.seeds,
        ):
            array[children] = array[parents]
        self.tokens[children, self.num_tokens[children] - 1] = last_tokens
        for child in children.tolist():
            self.free(child)

    def update_block_table(self, slot: int, start: int, block_ids: Sequence[int]) -> None:
        """Do `block_table[start:] = block_ids`."""
        per_block = self._pages_per_block
        pages = block_ids
        if per_block > 1:
            pages = [block * per_block + page for block in block_ids for page in range(per_block)]
        self.num_pages[slot] = end = start * per_block + len(pages)
        self.page_tables[slot, start * per_block : end] = pages

    def update_window_table(self, slot: int, start: int, block_ids: Sequence[int]) -> None:
        per_block, groups = self._pages_per_block, self.window_tables.shape[2]
        first_pages = np.reshape(block_ids, (-1, 1, groups)) * per_block
        pages = (first_pages + np.arange(per_block)[:, None]).reshape(-1, groups)
        self.num_window_pages[slot] = end = start * per_block + len(pages)
        self.window_tables[slot, start * per_block : end] = pages

    def pages_of_states(self, block_ids: Sequence[Sequence[int]]) -> NDArray[np.int32]:
        """A row of pages for each of these recurrent states."""
        per_block, shape = self._pages_per_block, (len(block_ids), self.state_pages.shape[1])
        pages = np.array(block_ids, np.int32)[..., None] * per_block + np.arange(per_block)
        return np.array(pages, np.int32).reshape(shape)

    def append_tokens(self, slots: Integers, offsets: Integers, tokens: Integers) -> None:
        """Append sampled tokens. A slot may repeat, and `offsets` numbers its tokens from 0."""
        self.tokens[slots, self.num_tokens[slots] + offsets] = tokens
        np.add.at(self.num_tokens, slots, 1)
        # Each token after a sequence's first follows an accepted draft token, which is already
        # computed. The keys and values of a rejected one are overwritten later.
        np.add.at(self.num_computed_tokens, slots, np.sign(offsets))
        if self.logit_edits or self.grammars:
            for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
                if slot in self.logit_edits:
                    self.logit_edits[slot].append(token)
                if slot in self.grammars:
                    self.grammars[slot].matcher.consume_token(token)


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
