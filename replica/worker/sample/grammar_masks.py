"""Constrained decoding: before sampling, tokens that a grammar forbids are ruled out."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from replica.errors import RequestError
from replica.model_config.spec import ModelSpec
from replica.protocol.steps import NewRequestData
from replica.structured_output.compiler import GrammarCompiler
from replica.worker.inputs import NO_GUESS, SampleRows
from replica.worker.sequence_table import SequenceTable
from warmroute_kernels.interface import Kernels

if TYPE_CHECKING:
    from llguidance import LLMatcher

_BITS = (1 << np.arange(8)).astype(np.uint8)


def banned(kernels: Kernels, allowed: NDArray[np.uint8], vocab: int) -> torch.Tensor:
    """Only the bits travel to the device, where each becomes a boolean."""
    bits = kernels.upload(allowed)[:, :, None] & kernels.upload(_BITS)
    return (bits == 0).flatten(1)[:, :vocab]


class GrammarMasks:
    def __init__(self, spec: ModelSpec) -> None:
        self.compiler = GrammarCompiler(spec)
        self._kept: dict[str, LLMatcher] = {}
        self._last: tuple[str, LLMatcher] | None = None

    def keep(self, grammar: str) -> None:
        """Compile a grammar ahead of its sequences. Another thread may call this."""
        with suppress(RequestError):
            self._kept[grammar] = self.compiler.compile(grammar)

    def drop(self, grammar: str) -> None:
        self._kept.pop(grammar, None)

    def matcher(self, admission: NewRequestData) -> "LLMatcher | None":
        """A sequence's own, which has read the output that the sequence comes with."""
        if not (grammar := admission.sampling.grammar):
            return None
        if (compiled := self._kept.get(grammar)) is None:
            if self._last is None or self._last[0] != grammar:
                self._last = grammar, self.compiler.compile(grammar)
            compiled = self._last[1]
        matcher = compiled.deep_copy()
        matcher.consume_tokens(list(admission.tokens[admission.prompt_length :]))
        return matcher

    def masks(
        self, kernels: Kernels, table: SequenceTable, rows: SampleRows, vocab: int
    ) -> tuple[slice, torch.Tensor] | None:
        """The rows of logits from the first that is constrained to the last, and what they ban."""
        slots = rows.slots.tolist() if table.grammars else []
        if not (bound := [row for row, slot in enumerate(slots) if slot in table.grammars]):
            return None
        first, end, guesses = bound[0], bound[-1] + 1, rows.guesses.tolist()
        allowed = np.full((end - first, -(-vocab // 32) * 4), 0xFF, np.uint8)
        for row in bound:
            if not rows.offsets[row]:
                draft = guesses[row : guesses.index(NO_GUESS, row)]
                self._allow(allowed[row - first :], *table.grammars[slots[row]], draft)
        return slice(first, end), banned(kernels, allowed, vocab)

    def _allow(
        self, rows: NDArray[np.uint8], matcher: "LLMatcher", stops: Sequence[int], draft: list[int]
    ) -> None:
        """A row after a token that ends the answer, or is banned, is never used."""
        read = 0
        self._fill(rows[0], matcher, stops)
        for token in draft:
            if token in stops or not rows[read, token // 8] & _BITS[token % 8]:
                break
            matcher.consume_token(token)
            read += 1
            self._fill(rows[read], matcher, stops)
        if read:
            matcher.rollback(read)

    def _fill(self, row: NDArray[np.uint8], matcher: "LLMatcher", stops: Sequence[int]) -> None:
        matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.size)
        if matcher.is_error():  # it has outgrown llguidance's limits, so the request must fail
            row[:] = 0
            return
        # The request's end tokens stand in for llguidance's.
        for token in getattr(self.compiler.vocabulary, "eos_tokens", ()):
            row[token // 8] &= ~_BITS[token % 8]
        for token in stops if matcher.is_accepting() else ():
            row[token // 8] |= _BITS[token % 8]
