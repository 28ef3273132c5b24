"""Picks every sequence's next token in one pass, whatever their settings.

Each operation works row by row in a fixed order, so a row's token does not depend on the batch.
"""

import hashlib
import struct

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


def sample(
    kernels: Kernels, logits: Tensor, sequences: list[WorkerSequence]
) -> tuple[list[int], dict[int, Logprobs]]:
    """Return each row's token, and logprobs for the rows that want them. It changes `logits`."""
    wanted = {
        row: sequence.sampling.logprobs
        for row, sequence in enumerate(sequences)
        if sequence.sampling.logprobs is not None
    }
    logprobs = logits[list(wanted)].log_softmax(-1) if wanted else None
    adjust(logits, sequences)

    tokens = kernels.argmax(logits)
    peaks = logits.gather(1, tokens[:, None])  # NaN counts as the largest value
    vocab = logits.shape[1]
    draws = {
        row: _draw_for(sequence, vocab)
        for row, sequence in enumerate(sequences)
        if sequence.sampling.temperature >= _GREEDY_BELOW
    }
    if draws:
        tokens[list(draws)] = kernels.draw(logits, draws)
    checked = torch.where(peaks[:, 0].isfinite(), tokens, NO_TOKEN)
    if logprobs is None:
        return checked.tolist(), {}

    table = _tabulate(logprobs, tokens[list(wanted)], max(wanted.values()))
    host = torch.cat([checked.double(), table.flatten()]).cpu()  # the step's one read
    lines = host[len(tokens) :].view(table.shape).tolist()
    entries = zip(wanted.items(), lines, strict=True)
    return host[: len(tokens)].long().tolist(), {r: _entry(line, k) for (r, k), line in entries}


def score(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprobs]:
    """Return the logprobs of given tokens, one for each row."""
    chosen = torch.tensor(tokens, device=logits.device)
    lines = _tabulate(logits.log_softmax(-1), chosen, alternatives).tolist()
    return [_entry(line, alternatives) for line in lines]


def _draw_for(sequence: WorkerSequence, vocab: int) -> Draw:
    s = sequence.sampling
    number = uniform(s.seed, sequence.choice, sequence.output_length)
    return Draw(s.temperature, min(s.top_k or vocab, vocab), s.top_p, s.min_p, number)


def _tabulate(logprobs: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """Rows of: the token's logprob, the likeliest tokens, and their logprobs."""
    top = logprobs.topk(min(alternatives, logprobs.shape[1]))
    parts = logprobs.gather(1, tokens[:, None]), top.indices, top.values
    # JSON has no infinity. OpenAI gives -9999 for a token that is out of the question.
    return torch.cat([part.double() for part in parts], 1).nan_to_num_(-9999, neginf=-9999)


def _entry(line: list[float], alternatives: int) -> Logprobs:
    middle = len(line) // 2 + 1
    tokens = [int(token) for token in line[1:middle][:alternatives]]
    return Logprobs(line[0], tokens, line[middle:][:alternatives])
