"""A matrix product that widens 4-bit weights in registers."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmroute_kernels.gpu.tiles import AwqCase, AwqShape, awq_shape, card_of
from warmroute_kernels.interface import AWQWeight

_MAX_DEPTH = 128  # inputs in one turn of the loop
_FEW_TOKENS = 32


class Packed(NamedTuple):
    """The first and the second half of a turn's inputs share their bytes."""

    codes: Tensor  # uint8 [inputs / 2, outputs]
    zeros: Tensor  # uint8 [groups, outputs]
    scales: Tensor  # float16 [groups, outputs]
    bias: Tensor | None
    narrow: AwqCase  # for few tokens
    wide: AwqCase


def pack(weight: AWQWeight, bias: Tensor | None, device: torch.device) -> Packed:
    codes, zeros, scales = (part.to(device).T.contiguous() for part in weight)
    depth = math.gcd(weight.group, _MAX_DEPTH)
    halves = codes.view(-1, 2, depth // 2, codes.shape[1])
    codes = (halves[:, 0] | halves[:, 1] << 4).flatten(0, 1)
    narrow, wide = (AwqCase(kind, card_of(device), depth) for kind in ("narrow", "wide"))
    return Packed(codes, zeros, scales.half(), bias, narrow, wide)


def linear(x: Tensor, weight: Packed, tile: AwqShape | None = None) -> Tensor:
    (tokens, inputs), (groups, outputs) = x.shape, weight.scales.shape
    out, group = x.new_empty(tokens, outputs), inputs // groups
    case = weight.narrow if tokens <= _FEW_TOKENS else weight.wide
    tile = tile or awq_shape(case, x.dtype.itemsize)
    _multiply[triton.cdiv(tokens, tile.rows), triton.cdiv(outputs, tile.columns)](
        *(x, weight.codes, weight.zeros, weight.scales, weight.bias, out),
        *(tokens, inputs, outputs, group),
        *(tile.rows, tile.columns, case.depth // 2),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=255,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, HALF)
    real = column < OUTPUTS
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, 2 * HALF):
        both = tl.load(codes + (first // 2 + k)[:, None] * OUTPUTS + column, mask=real, other=0)
        at = first // GROUP * OUTPUTS + column
        zero = tl.load(zeros + at, mask=real, other=0).to(tl.float32)
        scale = tl.load(scales + at, mask=real, other=0.0).to(tl.float32)
        for half in tl.static_range(2):
            inputs = x + row * INPUTS + (first + half * HALF + k)[None, :]
            a = tl.load(inputs, mask=row < tokens, other=0.0)
            b = (((both >> 4 * half) & 15).to(tl.float32) - zero) * scale
            sums = tl.dot(a, b.to(a.dtype), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, mask=real, other=0.0).to(tl.float32)
    tl.store(
        out + row * OUTPUTS + column, sums.to(out.dtype.element_ty), mask=(row < tokens) & real
    )
