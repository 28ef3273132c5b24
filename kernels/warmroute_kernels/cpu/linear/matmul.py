"""Matmul of float32 activations with weights in the checkpoint's dtype, accumulated in float32."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu.memory import Arena
from warmroute_kernels.cpu.metadata import NUM_TOKENS
from warmroute_kernels.cpu.simd import vector
from warmroute_kernels.cpu.simd.target import HAS_FLOAT16, LANES, entry_point, inline, jit
from warmroute_kernels.cpu.simd.tile import PANEL, ROWS, multiply
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, load, store
from warmroute_kernels.cpu.work_stealing import TASK_ID, THREAD_ID, next_task, try_commit

BLOCK_ROWS = 96  # activation rows per task, which stay in cache while the weights stream past


def pack(weight: torch.Tensor, arena: Arena) -> NDArray[Any]:
    """Pack [out_features, in_features] into zero-padded panels of [in_features, PANEL]."""
    if weight.dtype == torch.float16 and not HAS_FLOAT16:
        weight = weight.float()
    out_features, in_features = weight.shape
    if padding := -out_features % PANEL:
        weight = torch.cat([weight, weight.new_zeros(padding, in_features)])
    halves = weight.reshape(-1, 2, LANES, in_features)
    # In bfloat16, word j holds column j in its low half and column j + LANES in its high half.
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    source = halves.permute(order)
    memory = arena.allocate(weight.nbytes)
    torch.from_numpy(memory).view(weight.dtype).view(source.shape).copy_(source)
    storage_dtypes = {
        torch.bfloat16: np.uint32,
        torch.float16: np.uint16,
        torch.float32: np.float32,
    }
    return memory.view(storage_dtypes[weight.dtype]).reshape(len(halves), in_features, -1)


@entry_point
def matmul(
    ctx: Any,
    metadata: Any,
    x: Any,
    in_features: int,
    panels: Any,
    stride: int,
    bias: Any,
    out: Any,
    out_features: int,
    scratch: Any,
) -> None:
    """out = x @ weight.T + bias, where `panels` is `pack(weight)`."""
    while next_task(
        ctx, num_tasks(metadata, out_features), straggler_timeout(metadata, in_features)
    ):
        panel, first_row, rows = block = task_block(ctx, metadata, out_features)
        tile_rows, acc = balanced_size(rows, ROWS), thread_scratch(ctx, scratch)
        weights = at(panels, panel * in_features * stride)
        # Each tile of a panel prefetches its share of the next panel.
        prefetch, prefetch_stride = (
            at(weights, in_features * stride),
            -(-stride // -(-rows // tile_rows)),
        )
        for row in range(0, rows, tile_rows):
            multiply(
                min(tile_rows, rows - row),
                in_features,
                (at(x, (first_row + row) * in_features), in_features),
                (weights, stride, LANES),
                (at(acc, row * PANEL), PANEL),
                False,
                ((prefetch,), prefetch_stride * vector.itemsize(panels)),
            )
            prefetch = at(prefetch, prefetch_stride * in_features)
        if try_commit(ctx):
            store_panel(block, acc, bias, out, out_features)


@inline
def num_tasks(metadata: Pointer, out_features: int) -> Any:
    """A task multiplies one block of activation rows by one weight panel."""
    return -(-out_features // PANEL) * -(-metadata[NUM_TOKENS] // BLOCK_ROWS)


@inline
def task_block(ctx: Pointer, metadata: Pointer, out_features: int) -> tuple[int, int, int]:
    """The current task's (panel, first row, number of rows)."""
    tokens, panels = metadata[NUM_TOKENS], -(-out_features // PANEL)
    block_rows = balanced_size(tokens, BLOCK_ROWS)
    first_row = ctx[TASK_ID] // panels * block_rows
    return ctx[TASK_ID] % panels, first_row, min(block_rows, tokens - first_row)


@inline
def straggler_timeout(metadata: Pointer, in_features: int) -> Any:
    """Spins to wait before taking over a task: a few times its run time, at about 0.5 us each."""
    return 30 + (8 + min(metadata[NUM_TOKENS], BLOCK_ROWS)) * in_features // 150


@inline
def thread_scratch(ctx: Pointer, scratch: Pointer) -> Pointer:
    return at(scratch, ctx[THREAD_ID] * BLOCK_ROWS * PANEL)


@jit
def store_panel(block: Any, acc: Pointer, bias: Pointer, out: Pointer, out_features: int) -> None:
    """Write `acc` plus the bias to `out`, skipping the panel's padding columns."""
    panel, first_row, rows = block
    columns, panel_bias = min(PANEL, out_features - panel * PANEL), at(bias, panel * PANEL)
    for row in range(rows):
        acc_row, out_row = (
            at(acc, row * PANEL),
            at(out, (first_row + row) * out_features + panel * PANEL),
        )
        if columns == PANEL:
            for d in range(0, PANEL, WIDTH):
                store(at(out_row, d), load(at(acc_row, d)) + load(at(panel_bias, d)))
        else:
            for d in range(columns):
                out_row[d] = acc_row[d] + panel_bias[d]


@jit
def balanced_size(total: int, max_size: int) -> int:
    """The chunk size that splits `total` most evenly into the fewest chunks of up to `max_size`."""
    return -(-total // -(-total // max_size))
