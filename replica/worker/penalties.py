"""The changes that requests make to single logits, applied to the whole batch at once."""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from replica.worker.sequence import WorkerSequence
from warmroute_kernels.interface import Kernels


class _Edits:
    """(row, token, value) triples, gathered on the host."""

    def __init__(self, kernels: Kernels, vocab: int) -> None:
        self._kernels, self._vocab = kernels, vocab
        self._places: list[NDArray[np.int64]] = []
        self._values: list[NDArray[np.float32]] = []

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, row: int, tokens: Collection[int], values: ArrayLike) -> None:
        ids = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.int64)
        self._places.append(row * self._vocab + ids)
        self._values.append(np.full(len(ids), values, np.float32))

    def upload(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return indices into the flattened logits, and their values."""
        places, values = np.concatenate(self._places), np.concatenate(self._values)
        return self._kernels.upload(places), self._kernels.upload(values)


def adjust(kernels: Kernels, logits: torch.Tensor, sequences: list[WorkerSequence]) -> None:
    """Apply in place the bias, the three penalties, and the ban on stopping before `min_tokens`."""
    bias, repeated, counted, banned = (_Edits(kernels, logits.shape[1]) for _ in range(4))
    for row, sequence in enumerate(sequences):
        sampling, counts = sequence.sampling, sequence.output_counts
        if sampling.logit_bias:
            tokens, amounts = zip(*sampling.logit_bias, strict=True)
            bias.add(row, tokens, amounts)
        if sequence.seen is not None:
            repeated.add(row, sequence.seen, sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            times = np.fromiter(counts.values(), np.float32)
            counted.add(
                row, counts, -sampling.presence_penalty - sampling.frequency_penalty * times
            )
        if sequence.output_length < sampling.min_tokens:
            banned.add(row, sampling.stop_token_ids, -np.inf)

    flat = logits.view(-1)
    if bias:
        flat.index_add_(0, *bias.upload())
    if repeated:
        # A token that is listed twice is given the same value twice.
        places, penalty = repeated.upload()
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / penalty, seen * penalty)
    for edits in counted, banned:
        if edits:
            flat.index_add_(0, *edits.upload())
