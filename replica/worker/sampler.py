"""Picks every sequence's next token in one pass, whatever their settings.

Each operation works row by row in a fixed order, so a row's token does not depend on the batch.
"""

import hashlib
import struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from replica.protocol import Logprobs
from replica.steps import NO_TOKEN
from replica.worker.penalties import adjust
from replica.worker.sequence import WorkerSequence
from warmroute_kernels.interface import Draw, Kernels

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in (0, 1) that any replica would draw for this token."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed, choice, position), digest_size=6).digest()
    return (int.from_bytes(digest, "little") + 0.5) / 2**48


class Sampled(NamedTuple):
    tokens: Tensor
    scored: dict[int, int]  # the rows that want logprobs, and their numbers of alternatives
    table: Tensor | None  # a line for each of those


def sample(
    kernels: Kernels,
    logits: Tensor,
    sequences: list[WorkerSequence],
    bans: tuple[slice, Tensor] | None = None,
) -> Sampled:
    """It changes `logits`, and reads nothing back from the device."""
    wanted = {
        row: sequence.sampling.logprobs
        for row, sequence in enumerate(sequences)
        if sequence.sampling.logprobs is not None
    }
    if wanted:
        scored = kernels.upload(np.array([*wanted]))
        logprobs = logits[scored].log_softmax(-1)
    adjust(kernels, logits, sequences)
    if bans:
        logits[bans[0]].masked_fill_(bans[1], -torch.inf)

    tokens = kernels.argmax(logits)
    peaks = logits.gather(1, tokens[:, None])  # NaN counts as the largest value
    vocab = logits.shape[1]
    draws = {
        row: _draw_for(sequence, vocab)
        for row, sequence in enumerate(sequences)
        if sequence.sampling.temperature >= _GREEDY_BELOW
    }
    if draws:
        tokens.index_copy_(0, kernels.upload(np.array([*draws])), kernels.draw(logits, draws))
    table = tabulate(logprobs, tokens[scored], max(wanted.values())) if wanted else None
    return Sampled(tokens.masked_fill_(~peaks[:, 0].isfinite(), NO_TOKEN), wanted, table)


def _draw_for(sequence: WorkerSequence, vocab: int) -> Draw:
    s = sequence.sampling
    number = uniform(s.seed, sequence.choice, sequence.output_length)
    return Draw(s.temperature, min(s.top_k or vocab, vocab), s.top_p, s.min_p, number)


def tabulate(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """Lines of: the token's logprob, the likeliest tokens, and their logprobs."""
    top = logprobs.topk(min(alternatives, logprobs.shape[1]))
    parts = logprobs.gather(1, tokens[:, None]), top.indices, top.values
    # JSON has no infinity. OpenAI gives -9999 for a token that is out of the question.
    return torch.cat([part.double() for part in parts], 1).nan_to_num_(-9999, neginf=-9999)


def entry(line: list[float], alternatives: int | None = None) -> Logprobs:
    """Read a line of a table."""
    middle = len(line) // 2 + 1
    tokens = [int(token) for token in line[1:middle][:alternatives]]
    return Logprobs(line[0], tokens, line[middle:][:alternatives])
