"""LoRA's shrink and expand, on the layout of `warmroute_kernels/lora.py`.

Both use the matmul's microkernel in float32, so a token's result has the same bits in any tile.
A token with no adapter is in no tile, and its row is not touched.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmroute_kernels import lora
from warmroute_kernels.cpu.graph import CpuGraph
from warmroute_kernels.cpu.linear import float32
from warmroute_kernels.cpu.memory import Floats, aligned_zeros
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import HAS_FLOAT16, LANES, entry_point, inline
from warmroute_kernels.cpu.simd.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, fma, load, splat, store
from warmroute_kernels.cpu.work_stealing import TASK_ID, THREAD_ID, next_task
from warmroute_kernels.lora import ENTRY_SIZE, MAX_PARTS, TILE_SIZE, LoraConfig, LoraSlots

_TASK_COLUMNS = 1024  # of an expand
_PREFETCH_ROWS = 128  # a slot is read from start to end, so this runs on into the next matrix


class CpuLoraSlots(LoraSlots):
    panel, tile_tokens = PANEL, ROWS

    def __init__(self, config: LoraConfig, threads: int) -> None:
        super().__init__(config, torch.device("cpu"), torch.from_numpy)
        self._threads = threads

    def add(self, graph: CpuGraph, out: Floats, x: Floats, layer: int) -> None:
        (inputs, outputs), width = self.config.layers[layer], self.shrunk_widths[layer]
        panels = self.weights.view(torch.uint8).numpy().view(float32.STORAGE[self.config.dtype])
        shrunk, scales = graph.buffer(len(x), width), self.scales[layer].numpy()
        slots = self.tiles.numpy(), self.tables[layer].numpy(), panels, *panels.shape[1:]
        gathered = graph.buffer(self._threads * ROWS, inputs)
        graph.add(shrink, *slots, x, inputs, shrunk, width, gathered)
        tasks = len(outputs), -(-max(outputs) // _TASK_COLUMNS)
        sums = graph.buffer(self._threads * ROWS, PANEL)
        graph.add(expand, *slots, scales, shrunk, width, out, sum(outputs), *tasks, sums)

    def _allocate(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        """From NumPy, for its huge pages. A slot takes up memory only once it is loaded."""
        dtype = self.config.dtype
        if dtype == torch.float16 and not HAS_FLOAT16:
            dtype = torch.float32
        memory = aligned_zeros(int(np.prod(shape)) * dtype.itemsize)
        return torch.from_numpy(memory).view(dtype).view(shape)

    def _as_panels(self, matrix: Tensor) -> Tensor:
        return float32.pack(matrix)


@entry_point
def shrink(
    ctx: Any,
    metadata: Any,
    tiles: Any,
    tables: Any,
    panels: Any,
    slot_rows: int,
    stride: int,
    x: Any,
    inputs: int,
    shrunk: Any,
    width: int,
    scratch: Any,
) -> None:
    """shrunk = x @ A.T, with its rows in the tiles' order. A task is one tile and one panel."""
    per_tile = width // PANEL
    while tiles[0] and next_task(ctx, tiles[0] * per_tile):
        tile, panel = divmod(ctx[TASK_ID], per_tile)
        slot, first, rows, tokens = _tile(tiles, tile)
        entry = at(tables, slot * ENTRY_SIZE)
        if panel * PANEL >= entry[lora.TOTAL_RANK]:
            continue
        source = at(x, tokens[0] * inputs)
        if tokens[rows - 1] - tokens[0] >= rows:  # they are not neighbours
            source = at(scratch, ctx[THREAD_ID] * ROWS * inputs)
            for row in range(rows):
                vector.copy(at(source, row * inputs), at(x, tokens[row] * inputs), inputs)
        a = at(panels, (slot * slot_rows + entry[lora.A_START] + panel * inputs) * stride)
        target = at(shrunk, first * width + panel * PANEL)
        _multiply(rows, inputs, (source, inputs), a, stride, (target, width))


@entry_point
def expand(
    ctx: Any,
    metadata: Any,
    tiles: Any,
    tables: Any,
    panels: Any,
    slot_rows: int,
    stride: int,
    scales: Any,
    shrunk: Any,
    width: int,
    out: Any,
    out_features: int,
    parts: int,
    tasks_per_part: int,
    scratch: Any,
) -> None:
    """out += scale * shrunk @ B.T. A task is one tile and some columns of one part."""
    sums = at(scratch, ctx[THREAD_ID] * ROWS * PANEL)
    while tiles[0] and next_task(ctx, tiles[0] * parts * tasks_per_part):
        tile, task = divmod(ctx[TASK_ID], parts * tasks_per_part)
        part, begin = task // tasks_per_part, task % tasks_per_part * _TASK_COLUMNS
        slot, first, rows, tokens = _tile(tiles, tile)
        fields = at(tables, slot * ENTRY_SIZE + lora.HEADER_SIZE + part * lora.PART_SIZE)
        rank, scale = np.intp(fields[lora.RANK]), scales[slot * MAX_PARTS + part]
        end = min(begin + _TASK_COLUMNS, fields[lora.OUTPUTS]) if rank else 0
        source = at(shrunk, first * width + fields[lora.FIRST_RANK])
        b = at(panels, (slot * slot_rows + fields[lora.B_START] + begin // PANEL * rank) * stride)
        part_out = at(out, fields[lora.FIRST_OUTPUT])
        for column in range(begin, end, PANEL):
            _multiply(rows, rank, (source, width), b, stride, (sums, PANEL))
            b = at(b, rank * stride)
            for row in range(rows):
                target = at(part_out, tokens[row] * out_features + column)
                _add_scaled(target, at(sums, row * PANEL), scale, end - column)


@inline
def _tile(tiles: Pointer, tile: int) -> Any:
    """Its slot, its first row of `shrunk`, its number of tokens, and a pointer to those."""
    fields = at(tiles, 1 + TILE_SIZE * tile)
    slot, first, rows = np.intp(fields[0]), np.intp(fields[1]), np.intp(fields[2])
    return slot, first, rows, at(tiles, 1 + TILE_SIZE * tiles[0] + first)


@inline
def _multiply(rows: int, depth: int, left: Any, panel: Pointer, stride: int, out: Any) -> None:
    ahead = (at(panel, _PREFETCH_ROWS * stride),), stride * vector.itemsize(panel)
    multiply(rows, depth, left, (panel, stride, LANES), out, False, ahead)


@inline
def _add_scaled(target: Pointer, values: Pointer, scale: Any, columns: int) -> None:
    """Of a panel's row, only the first `columns` exist."""
    if columns >= PANEL:
        for d in range(0, PANEL, WIDTH):
            store(at(target, d), fma(splat(scale), load(at(values, d)), load(at(target, d))))
    else:
        for d in range(columns):
            target[d] += scale * values[d]
