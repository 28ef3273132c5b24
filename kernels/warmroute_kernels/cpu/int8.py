"""A matrix product in 8-bit integers.

Weights and activations each have a scale for every GROUP values of a row. A group's sum is exact,
and groups are added in order, so an output has the same bits in any batch.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray

from warmroute_kernels.cpu import vector
from warmroute_kernels.cpu.int8_tile import GROUP, GROUP_WORDS, ROWS, WEIGHT_OFFSET, multiply
from warmroute_kernels.cpu.matmul import even_piece
from warmroute_kernels.cpu.memory import Arena
from warmroute_kernels.cpu.target import LANES, kernel, routine
from warmroute_kernels.cpu.tile import PANEL
from warmroute_kernels.cpu.vector import WIDTH, at, load, splat

_BLOCK_BYTES = 256 * 1024  # of activations, which stay in L2 while the weights stream past
_FEW = 8  # rows that take less time to quantize than to hand to other threads


def pack(weight: torch.Tensor, arena: Arena) -> NDArray[np.int32]:
    """Quantize [outputs, depth] into [panels, groups, GROUP_WORDS]."""
    outputs, depth = weight.shape
    panels, groups = -(-outputs // PANEL), -(-depth // GROUP)
    packed = arena.take(4 * panels * groups * GROUP_WORDS).reshape(panels, groups, -1)
    piece = max(1, (1 << 22) // (PANEL * depth))  # panels, so that the float copies stay small
    for first in range(0, panels, piece):
        part = weight[first * PANEL : (first + piece) * PANEL].float()
        part = torch.nn.functional.pad(part, (0, -depth % GROUP, 0, -len(part) % PANEL))
        part = part.view(-1, PANEL, groups, GROUP)
        # A little above the exact scale, since bfloat16 may round it down.
        scales = (part.abs().amax(-1, keepdim=True) * ((1 + 2**-8) / 127)).bfloat16()
        levels = (part / scales.float().clamp(min=1e-30)).round_().clamp_(-127, 127)
        levels = levels.add_(WEIGHT_OFFSET).short().to(torch.uint8)
        fours = levels.view(-1, PANEL, groups, GROUP // 4, 4).permute(0, 2, 3, 1, 4)
        pairs = scales.view(-1, 2, LANES, groups).permute(0, 3, 2, 1).contiguous()
        both = torch.cat([fours.flatten(2), pairs.flatten(2).view(torch.uint8)], 2)
        packed[first : first + piece] = both.numpy()
    return packed.view(np.int32)


@kernel
def matmul(x: NDArray[Any], panels: NDArray[Any], out: NDArray[Any], threads: int) -> None:
    """out = x @ weight.T, for panels = pack(weight). The depth of `x` is whole groups."""
    rows, depth = x.shape
    levels = np.empty((rows, depth), np.int8)
    scales = np.empty((rows, depth // GROUP), np.float32)
    starts = np.empty((rows, depth // GROUP), np.int32)
    if rows <= _FEW:
        for row in range(rows):
            _quantize(x, levels, scales, starts, row)
    else:
        for row in prange(rows):
            _quantize(x, levels, scales, starts, np.intp(row))
    for thread in prange(threads):
        share = np.intp(thread)
        begin, end = len(panels) * share // threads, len(panels) * (share + 1) // threads
        _multiply_integers(levels, scales, starts, panels, out, begin, end)


@routine
def _quantize(x: Any, levels: Any, scales: Any, starts: Any, row: int) -> None:
    zero = splat(0.0)
    for group in range(scales.shape[1]):
        begin, peak, poison, total = row * x.shape[1] + group * GROUP, zero, zero, zero
        for d in range(begin, begin + GROUP, WIDTH):
            values = load(at(x, d))
            peak = vector.maximum(peak, vector.maximum(values, zero - values))
            poison = vector.fma(values, zero, poison)  # NaN if any value is not finite
        scale = vector.maximum(vector.max_across(peak), splat(1e-30)) / splat(127.0)
        inverse = splat(1.0) / scale
        for d in range(begin, begin + GROUP, WIDTH):
            rounded = vector.fma(load(at(x, d)), inverse, splat(vector.ROUNDER))
            vector.store_low_bytes(at(levels, d), rounded)
            total = total + (rounded - splat(vector.ROUNDER))
        scales[row, group] = vector.first(scale + vector.sum_across(poison))
        whole = vector.first(vector.maximum(vector.sum_across(total), splat(-127.0 * GROUP)))
        starts[row, group] = -WEIGHT_OFFSET * np.int32(whole)  # which takes the offset out again


@routine
def _multiply_integers(
    levels: Any, scales: Any, starts: Any, panels: Any, out: Any, begin: int, end: int
) -> None:
    (rows, depth), groups, width = levels.shape, scales.shape[1], out.shape[1]
    block_rows = even_piece(rows, max(1, _BLOCK_BYTES // depth // ROWS) * ROWS)
    for top in range(0, rows, block_rows):
        bottom = min(top + block_rows, rows)
        height = even_piece(bottom - top, ROWS)
        for panel in range(begin, end):
            for row in range(top, bottom, height):
                multiply(
                    min(height, bottom - row),
                    groups,
                    (at(levels, row * depth), at(scales, row * groups), at(starts, row * groups)),
                    at(panels, panel * groups * GROUP_WORDS),
                    (at(out, row * width + panel * PANEL), width),
                )
