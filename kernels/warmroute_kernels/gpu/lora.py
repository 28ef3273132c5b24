"""LoRA's shrink and expand in Triton, on the layout of `warmroute_kernels/lora.py`.

The grids depend only on the step's size, and programs that find no tile end at once. So a CUDA
graph serves any mix of adapters. A small step splits the shrink along its inputs, and the expand
sums the splits in order, so no atomics are needed.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmroute_kernels import lora
from warmroute_kernels.lora import LoraFactors, LoraSlots, PackedAdapter

_PANEL, _TILE_TOKENS = tl.constexpr(LoraSlots.panel), tl.constexpr(LoraSlots.tile_tokens)
_TILE_SIZE, _MAX_PARTS = tl.constexpr(lora.TILE_SIZE), tl.constexpr(lora.MAX_PARTS)
_ENTRY_SIZE, _HEADER_SIZE = tl.constexpr(lora.ENTRY_SIZE), tl.constexpr(lora.HEADER_SIZE)
_A_START, _TOTAL_RANK = tl.constexpr(lora.A_START), tl.constexpr(lora.TOTAL_RANK)
_RANK, _FIRST_RANK, _B_START, _FIRST_OUTPUT, _OUTPUTS, _PART_SIZE = map(
    tl.constexpr,
    (lora.RANK, lora.FIRST_RANK, lora.B_START, lora.FIRST_OUTPUT, lora.OUTPUTS, lora.PART_SIZE),
)
_DEPTH = 128  # inputs in an iteration of the shrink
_COLUMNS = 256  # outputs in a program of the expand
_MAX_SPLITS = 16
_MIN_SPLIT_INPUTS = 256
_SHRINK_PROGRAMS = 1024  # enough to keep a card's memory busy


class GpuLoraSlots(LoraSlots):
    def pack(self, layers: Sequence[Sequence[LoraFactors | None]]) -> PackedAdapter:
        """Pinned, so that `load` does not make the host wait."""
        packed = super().pack(layers)
        return packed._replace(weights=packed.weights.pin_memory())

    def add(self, out: Tensor, x: Tensor, layer: int) -> None:
        (inputs, outputs), width = self.config.layers[layer], self.shrunk_widths[layer]
        tiles, panels = self.max_tiles(len(x)), width // self.panel
        limits = _SHRINK_PROGRAMS // (tiles * panels), inputs // _MIN_SPLIT_INPUTS
        splits = max(1, min(*limits, _MAX_SPLITS))
        shrunk = x.new_empty(len(x), splits, width, dtype=torch.float32)
        slots = self.tiles, self.tables, self.weights, layer * self.config.num_slots
        sizes = self.weights.shape[1], len(x), splits, width
        shrink[tiles, panels, splits](
            *(*slots, *sizes, shrunk, x.contiguous(), inputs, _DEPTH), num_stages=3
        )
        expand[tiles, -(-max(outputs) // _COLUMNS), len(outputs)](
            *(*slots, *sizes, shrunk, self.scales, out, sum(outputs)),
            *(math.gcd(self.panel, *outputs), _COLUMNS),
            num_stages=1,
            maxnreg=128,  # without this, ptxas spills registers to raise occupancy
        )


@triton.jit
def _tile(tiles: tl.tensor, tile: tl.tensor, num_tokens: int) -> tuple[tl.tensor, ...]:
    """Its slot, its rows of `shrunk`, its tokens, and which of those exist.

    The runs that capture a graph may have fewer tokens than the tiles were made for.
    """
    fields, rows = tiles + 1 + _TILE_SIZE * tile, tl.arange(0, _TILE_TOKENS)
    exists = rows < tl.load(fields + 2)
    rows += tl.load(fields + 1)
    tokens = tl.load(tiles + 1 + _TILE_SIZE * tl.load(tiles) + rows, exists, 0)
    exists &= (rows < num_tokens) & (tokens < num_tokens)
    return tl.load(fields), rows, tokens.to(tl.int64), exists


@triton.jit(do_not_specialize=["first_entry", "slot_rows", "num_tokens", "splits"])
def shrink(
    tiles: tl.tensor,
    tables: tl.tensor,
    weights: tl.tensor,
    first_entry: int,
    slot_rows: int,
    num_tokens: int,
    splits: int,
    width: int,
    shrunk: tl.tensor,
    x: tl.tensor,
    inputs: int,
    depth: tl.constexpr,
) -> None:
    """A program is one tile, one panel of the stacked As, and one split of the inputs."""
    tile, panel, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tile >= tl.load(tiles):
        return
    slot, rows, tokens, exists = _tile(tiles, tile, num_tokens)
    entry = tables + (first_entry + slot) * _ENTRY_SIZE
    if panel * _PANEL >= tl.load(entry + _TOTAL_RANK):
        return
    first_row = slot.to(tl.int64) * slot_rows + tl.load(entry + _A_START) + panel * inputs
    columns = tl.arange(0, _PANEL)
    a = weights + first_row * _PANEL + columns[None, :]
    sums = tl.zeros((_TILE_TOKENS, _PANEL), tl.float32)
    for block in range(split, tl.cdiv(inputs, depth), splits):
        k = block * depth + tl.arange(0, depth)
        mask = exists[:, None] & (k < inputs)[None, :]
        left = tl.load(x + tokens[:, None] * inputs + k[None, :], mask, 0.0)
        right = tl.load(a + k[:, None] * _PANEL, (k < inputs)[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    offsets = (rows[:, None] * splits + split) * width + panel * _PANEL + columns[None, :]
    tl.store(shrunk + offsets, sums, exists[:, None])


@triton.jit(do_not_specialize=["first_entry", "slot_rows", "num_tokens", "splits"])
def expand(
    tiles: tl.tensor,
    tables: tl.tensor,
    weights: tl.tensor,
    first_entry: int,
    slot_rows: int,
    num_tokens: int,
    splits: int,
    width: int,
    shrunk: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    out_features: int,
    alignment: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """A program is one tile and some columns of one part. `alignment` divides every part."""
    tile, begin, part = tl.program_id(0), tl.program_id(1) * block_columns, tl.program_id(2)
    if tile >= tl.load(tiles):
        return
    slot, rows, tokens, exists = _tile(tiles, tile, num_tokens)
    fields = tables + (first_entry + slot) * _ENTRY_SIZE + _HEADER_SIZE + part * _PART_SIZE
    rank, outputs = tl.load(fields + _RANK), tl.multiple_of(tl.load(fields + _OUTPUTS), alignment)
    if (rank == 0) | (begin >= outputs):
        return
    columns = begin + tl.arange(0, block_columns)
    first_row = slot.to(tl.int64) * slot_rows + tl.load(fields + _B_START)
    b = weights + (first_row + columns // _PANEL * rank) * _PANEL + columns % _PANEL
    source = shrunk + rows * splits * width + tl.load(fields + _FIRST_RANK)
    sums = tl.zeros((_TILE_TOKENS, block_columns), tl.float32)
    for first_rank in range(0, rank, _PANEL):
        k = first_rank + tl.arange(0, _PANEL)
        mask = (k < rank)[:, None] & (columns < outputs)[None, :]
        right = tl.load(b[None, :] + k[:, None] * _PANEL, mask, 0.0)
        left, present = tl.zeros((_TILE_TOKENS, _PANEL), tl.float32), exists[:, None] & (k < rank)
        for split in range(splits):
            left += tl.load(source[:, None] + split * width + k[None, :], present, 0.0)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    first_output = tl.multiple_of(tl.load(fields + _FIRST_OUTPUT), alignment)
    targets = out + tokens[:, None] * out_features + first_output + columns[None, :]
    written = exists[:, None] & (columns < outputs)[None, :]
    scale = tl.load(scales + (first_entry + slot) * _MAX_PARTS + part)
    total = tl.load(targets, written).to(tl.float32) + scale * sums
    tl.store(targets, total.to(out.dtype.element_ty), written)
