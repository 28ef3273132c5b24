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
from warmroute_kernels.interface import Kernels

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
    if rows := [row for row, s in enumerate(sequences) if s.sampling.temperature >= _GREEDY_BELOW]:
        tokens[rows] = _draw(kernels, logits[rows] - peaks[rows], [sequences[row] for row in rows])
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


def _draw(kernels: Kernels, logits: Tensor, sequences: list[WorkerSequence]) -> Tensor:
    """Apply temperature, top-k, top-p and min-p, in that order, and invert the distribution."""
    vocab, settings = logits.shape[1], [sequence.sampling for sequence in sequences]
    draws = [uniform(s.sampling.seed, s.choice, s.output_length) for s in sequences]
    columns = [
        (s.temperature, min(s.top_k or vocab, vocab), s.top_p, s.min_p, draw)
        for s, draw in zip(settings, draws, strict=True)
    ]
    table = torch.tensor(columns, dtype=torch.float64, device=logits.device)
    temperature, top_k, top_p, min_p, draw = table.split(1, 1)
    probs = logits.div_(temperature.float()).softmax(-1)

    # Each filter comes down to the least probability that it keeps.
    floor = probs.amax(-1, keepdim=True) * min_p.float()
    if rows := [row for row, s in enumerate(settings) if 0 < s.top_k < vocab or s.top_p < 1]:
        ranked = kernels.sort(probs[rows])
        mass, last = ranked.cumsum(-1, dtype=torch.float64), top_k[rows].long() - 1
        enough = torch.searchsorted(mass, top_p[rows] * mass.gather(1, last))
        floor[rows] = floor[rows].maximum(ranked.gather(1, enough.minimum(last)))
    mass = probs.masked_fill_(probs < floor, 0).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(mass, draw * mass[:, -1:])[:, 0].clamp_(max=vocab - 1)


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
