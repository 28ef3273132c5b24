"""A matrix product in 8-bit integers.

Weights and activations each have a scale for every GROUP values of a row. A group's sum is exact,
and groups are added in order, so an output has the same bits in any batch.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu.linear.matmul import (
    even_piece,
    own_scratch,
    panel_item,
    panel_items,
    patience,
    store_panel,
)
from warmroute_kernels.cpu.memory import Arena
from warmroute_kernels.cpu.metadata import TOKENS
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.int8_tile import GROUP, GROUP_WORDS, ROWS, WEIGHT_OFFSET, multiply
from warmroute_kernels.cpu.simd.target import LANES, inline, versioned
from warmroute_kernels.cpu.simd.tile import PANEL
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load_some, splat
from warmroute_kernels.cpu.work_stealing import ITEM, keep, take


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


@versioned
def quantize(
    seat: Any, step: Any, x: Any, depth: int, levels: Any, scales: Any, starts: Any
) -> None:
    """Fill `levels` in whole groups, and give each group a scale and the sum to start from."""
    groups = -(-depth // GROUP)
    while take(seat, step[TOKENS]):
        token = seat[ITEM]
        for group in range(groups):
            source, place = at(x, token * depth + group * GROUP), token * groups + group
            count = depth - group * GROUP
            values = (
                load_some(source, count),
                load_some(at(source, WIDTH), count - WIDTH),
                load_some(at(source, 2 * WIDTH), count - 2 * WIDTH),
                load_some(at(source, 3 * WIDTH), count - 3 * WIDTH),
            )
            scales[place], total = _quantize_group(values, at(levels, place * GROUP))
            starts[place] = -WEIGHT_OFFSET * total  # which takes the weights' offset out again


@inline
def _quantize_group(values: Any, levels: Pointer) -> Any:
    zero = peak = poison = total = splat(0.0)
    for part in values:
        peak = vector.maximum(peak, vector.maximum(part, zero - part))
        poison = vector.fma(part, zero, poison)  # NaN if any value is not finite
    scale = vector.maximum(vector.max_across(peak), splat(1e-30)) / splat(127.0)
    inverse = splat(1.0) / scale
    for index in range(len(values)):
        rounded = vector.fma(values[index], inverse, splat(vector.ROUNDER))
        vector.store_low_bytes(at(levels, index * WIDTH), rounded)
        total = total + (rounded - splat(vector.ROUNDER))
    total = vector.maximum(vector.sum_across(total), splat(-127.0 * GROUP))
    return vector.first(scale + vector.sum_across(poison)), np.int32(vector.first(total))


@versioned
def matmul(
    seat: Any,
    step: Any,
    levels: Any,
    scales: Any,
    starts: Any,
    groups: int,
    panels: Any,
    bias: Any,
    out: Any,
    width: int,
    scratch: Any,
) -> None:
    """out[tokens, width] = x @ weight.T + bias, for a quantized x and panels = pack(weight)."""
    while take(seat, panel_items(step, width), patience(step, groups * GROUP // 2)):
        panel, top, rows = work = panel_item(seat, step, width)
        height, target = even_piece(rows, ROWS), own_scratch(seat, scratch)
        for row in range(0, rows, height):
            place = (top + row) * groups
            multiply(
                min(height, rows - row),
                groups,
                (at(levels, place * GROUP), at(scales, place), at(starts, place)),
                at(panels, panel * groups * GROUP_WORDS),
                (at(target, row * PANEL), PANEL),
            )
        if keep(seat):
            store_panel(work, target, bias, out, width)
