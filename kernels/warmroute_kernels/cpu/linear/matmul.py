"""float32 activations times weights that keep their checkpoint's type, summed in float32."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu.memory import Arena
from warmroute_kernels.cpu.metadata import TOKENS
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import HAS_FLOAT16, LANES, inline, routine, versioned
from warmroute_kernels.cpu.simd.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load, store
from warmroute_kernels.cpu.work_stealing import ITEM, THREAD, keep, take

BLOCK_ROWS = 96  # of activations, which stay in the cache while the weights stream past


def pack(weight: torch.Tensor, arena: Arena) -> NDArray[Any]:
    """Cut [outputs, depth] into panels of [depth, PANEL], padded with zeros."""
    if weight.dtype == torch.float16 and not HAS_FLOAT16:
        weight = weight.float()
    outputs, depth = weight.shape
    if padding := -outputs % PANEL:
        weight = torch.cat([weight, weight.new_zeros(padding, depth)])
    halves = weight.reshape(-1, 2, LANES, depth)
    # In bfloat16, word j holds column j in its low half and column j + LANES in its high half.
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    source = halves.permute(order)
    memory = arena.take(weight.nbytes)
    torch.from_numpy(memory).view(weight.dtype).view(source.shape).copy_(source)
    stored = {torch.bfloat16: np.uint32, torch.float16: np.uint16, torch.float32: np.float32}
    return memory.view(stored[weight.dtype]).reshape(len(halves), depth, -1)


@versioned
def matmul(
    seat: Any,
    step: Any,
    x: Any,
    depth: int,
    panels: Any,
    stride: int,
    bias: Any,
    out: Any,
    width: int,
    scratch: Any,
) -> None:
    """out[tokens, width] = x[tokens, depth] @ weight.T + bias, for panels = pack(weight)."""
    while take(seat, panel_items(step, width), patience(step, depth)):
        panel, top, rows = work = panel_item(seat, step, width)
        height, target = even_piece(rows, ROWS), own_scratch(seat, scratch)
        weights = at(panels, panel * depth * stride)
        # Each tile of a panel prefetches its share of the next panel.
        upcoming, share = at(weights, depth * stride), -(-stride // -(-rows // height))
        for row in range(0, rows, height):
            multiply(
                min(height, rows - row),
                depth,
                (at(x, (top + row) * depth), depth),
                (weights, stride, LANES),
                (at(target, row * PANEL), PANEL),
                False,
                ((upcoming,), share * vector.item_size(panels)),
            )
            upcoming = at(upcoming, share * depth)
        if keep(seat):
            store_panel(work, target, bias, out, width)


@inline
def panel_items(step: Pointer, width: int) -> Any:
    """An item of work is one panel, for a block of rows."""
    return -(-width // PANEL) * -(-step[TOKENS] // BLOCK_ROWS)


@inline
def panel_item(seat: Pointer, step: Pointer, width: int) -> tuple[int, int, int]:
    """Return the panel, the first row, and the number of rows."""
    tokens, panels = step[TOKENS], -(-width // PANEL)
    block = even_piece(tokens, BLOCK_ROWS)
    top = seat[ITEM] // panels * block
    return seat[ITEM] % panels, top, min(block, tokens - top)


@inline
def patience(step: Pointer, depth: int) -> Any:
    """Turns of waiting, of about half a microsecond, that are a few times an item's length."""
    return 30 + (8 + min(step[TOKENS], BLOCK_ROWS)) * depth // 150


@inline
def own_scratch(seat: Pointer, scratch: Pointer) -> Pointer:
    return at(scratch, seat[THREAD] * BLOCK_ROWS * PANEL)


@routine
def store_panel(work: Any, source: Pointer, bias: Pointer, out: Pointer, width: int) -> None:
    """Add the bias, and leave out the columns that are padding."""
    panel, top, rows = work
    columns, own = min(PANEL, width - panel * PANEL), at(bias, panel * PANEL)
    for row in range(rows):
        sums, result = at(source, row * PANEL), at(out, (top + row) * width + panel * PANEL)
        if columns == PANEL:
            for d in range(0, PANEL, WIDTH):
                store(at(result, d), load(at(sums, d)) + load(at(own, d)))
        else:
            for d in range(columns):
                result[d] = sums[d] + own[d]


@routine
def even_piece(total: int, most: int) -> int:
    """The size that cuts `total` into the fewest, most even pieces of at most `most`."""
    return -(-total // -(-total // most))
