"""Reads a matrix in AutoAWQ's GEMM layout.

`qweight` is int32 [inputs, outputs / 8], `qzeros` int32 [groups, outputs / 8], and `scales`
[groups, outputs]. A weight is (code - zero) * scale.
"""

import math

import torch
from torch import Tensor

from replica.errors import SetupError
from replica.worker.models.checkpoint import Checkpoint
from warmroute_kernels.interface import AWQWeight

_SHIFTS = 0, 16, 4, 20, 8, 24, 12, 28  # of a word's eight outputs: the even ones come first
_MIN_GROUP = 32


def take_awq(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int], part: tuple[slice, slice], group: int
) -> AWQWeight:
    """`shape` and `part` are of [outputs, inputs]. A group of -1 is all of the inputs."""
    (outputs, inputs), group = shape, shape[1] if group < 0 else group
    (top, bottom, _), (first, last, _) = (s.indices(n) for s, n in zip(part, shape, strict=True))
    # Where a rank's share cuts a group, the groups become smaller ones with equal scales.
    own = math.gcd(group, first, last)
    if inputs % group or outputs % 8 or own % _MIN_GROUP:
        raise SetupError(
            f"{name} is {outputs} by {inputs} in AWQ groups of {group}, of which this worker takes "
            f"inputs {first} to {last}: "
            f"these must be multiples of {_MIN_GROUP}, and the outputs of 8"
        )
    words, groups = slice(top // 8, -(-bottom // 8)), torch.arange(first, last, own) // group

    def unpacked(kind: str, rows: int, wanted: slice) -> Tensor:
        packed = checkpoint.take_words(f"{name}.{kind}", rows, outputs // 8, part=(wanted, words))
        codes = torch.stack([(packed >> shift & 15).to(torch.uint8) for shift in _SHIFTS], -1)
        return codes.flatten(1)[:, top % 8 :][:, : bottom - top].T

    zeros = unpacked("qzeros", inputs // group, slice(None))
    scales = checkpoint.take(f"{name}.scales", inputs // group, outputs, dtype=torch.float16)
    groups = groups.to(zeros.device)
    codes = unpacked("qweight", inputs, slice(first, last))
    return AWQWeight(codes, zeros[:, groups], scales.T[top:bottom, groups])
