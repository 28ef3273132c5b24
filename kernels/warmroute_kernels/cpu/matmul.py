"""float32 activations times weights that keep their checkpoint's type, summed in float32."""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray

from warmroute_kernels.cpu.memory import Arena
from warmroute_kernels.cpu.target import HAS_FLOAT16, LANES, kernel, routine
from warmroute_kernels.cpu.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.vector import at

# The activations that stay in a core's L2 cache while the weights stream past.
_BLOCK_ROWS = 12 * ROWS
_BLOCK_VALUES = 80 * 1024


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


@kernel
def matmul(x: NDArray[Any], panels: NDArray[Any], out: NDArray[Any], threads: int) -> None:
    """out[rows, len(panels) * PANEL] = x[rows, depth] @ weight.T, for panels = pack(weight)."""
    for thread in prange(threads):
        share = np.intp(thread)
        begin, end = len(panels) * share // threads, len(panels) * (share + 1) // threads
        _multiply_panels(x, panels, out, begin, end)


@routine
def _multiply_panels(x: Any, panels: Any, out: Any, begin: int, end: int) -> None:
    _, depth, stride = panels.shape
    width = out.shape[1]
    block_rows = even_piece(len(x), _BLOCK_ROWS)
    block_depth = even_piece(depth, _BLOCK_VALUES // block_rows)
    for top in range(0, len(x), block_rows):
        bottom = min(top + block_rows, len(x))
        height = even_piece(bottom - top, ROWS)
        # Each tile of a panel prefetches its share of the next panel.
        share = -(-stride // -(-(bottom - top) // height))
        for k in range(0, depth, block_depth):
            steps = min(block_depth, depth - k)
            for panel in range(begin, end):
                weights = at(panels, (panel * depth + k) * stride)
                upcoming = at(weights, depth * stride)
                for row in range(top, bottom, height):
                    multiply(
                        min(height, bottom - row),
                        steps,
                        (at(x, row * depth + k), depth),
                        (weights, stride, LANES),
                        (at(out, row * width + panel * PANEL), width),
                        k > 0,
                        ((upcoming,), share * panels.itemsize),
                    )
                    upcoming = at(upcoming, share * steps)


@routine
def even_piece(total: int, most: int) -> int:
    """The size that cuts `total` into the fewest, most even pieces of at most `most`."""
    return -(-total // -(-total // most))
