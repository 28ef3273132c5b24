"""float32 activations times 4-bit weights, which are widened a few rows at a time.

Widening is exact, so a result has the same bits as it would with the weights in float32.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu.linear import matmul as plain
from warmroute_kernels.cpu.memory import Arena
from warmroute_kernels.cpu.simd.target import LANES, inline, versioned
from warmroute_kernels.cpu.simd.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.simd.unpack import load_codes
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, fma, load, store
from warmroute_kernels.cpu.work_stealing import THREAD, keep, take
from warmroute_kernels.interface import AWQWeight

MAX_ROWS = 128  # of a panel, that are widened at once


def pack(weight: AWQWeight, arena: Arena) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Return the panels, and [panels, groups, scales or offsets, 2 * WIDTH].

    A panel's values are cut into runs of 2 * WIDTH, whose two halves share their bytes.
    """
    codes, zeros, scales = (
        torch.nn.functional.pad(part, (0, 0, 0, -len(part) % PANEL)).unflatten(0, (-1, PANEL)).mT
        for part in weight
    )
    halves = codes.reshape(len(codes), -1, 2, WIDTH)
    panels = arena.take(codes.numel() // 2).reshape(len(codes), -1)
    panels[:] = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1).numpy()
    factors = torch.stack([scales.float(), -scales.float() * zeros], 2)
    return panels, factors.repeat(1, 1, 1, 2 * WIDTH // PANEL).numpy()


@versioned
def matmul(
    seat: Any,
    step: Any,
    x: Any,
    depth: int,
    panels: Any,
    factors: Any,
    group: int,
    widened: Any,
    bias: Any,
    out: Any,
    width: int,
    scratch: Any,
) -> None:
    own, piece = at(widened, seat[THREAD] * MAX_ROWS * PANEL), np.gcd(group, MAX_ROWS)
    while take(seat, plain.panel_items(step, width), plain.patience(step, 2 * depth)):
        panel, top, rows = work = plain.panel_item(seat, step, width)
        height, target = plain.even_piece(rows, ROWS), plain.own_scratch(seat, scratch)
        for first in range(0, depth, piece):
            codes = at(panels, (panel * depth + first) * (PANEL // 2))
            _widen(codes, at(factors, (panel * depth + first) // group * 4 * WIDTH), piece, own)
            for row in range(0, rows, height):
                multiply(
                    min(height, rows - row),
                    piece,
                    (at(x, (top + row) * depth + first), depth),
                    (own, PANEL, LANES),
                    (at(target, row * PANEL), PANEL),
                    first > 0,
                    ((at(codes, 2 * piece * (PANEL // 2)),), PANEL // 2),
                )
        if keep(seat):
            plain.store_panel(work, target, bias, out, width)


@inline
def _widen(codes: Pointer, factors: Pointer, rows: int, target: Pointer) -> None:
    scales = load(factors), load(at(factors, WIDTH))
    offsets = load(at(factors, 2 * WIDTH)), load(at(factors, 3 * WIDTH))
    for byte in range(0, rows * PANEL // 2, WIDTH):
        low, high = load_codes(at(codes, byte), 0, 15), load_codes(at(codes, byte), 4, 15)
        store(at(target, 2 * byte), fma(low, scales[0], offsets[0]))
        store(at(target, 2 * byte + WIDTH), fma(high, scales[1], offsets[1]))
