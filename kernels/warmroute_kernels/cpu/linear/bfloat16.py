"""Matmul of bfloat16 weights with activations that are rounded to bfloat16, summed in float32."""

from typing import Any

import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu.linear import matmul as dense
from warmroute_kernels.cpu.memory import Arena
from warmroute_kernels.cpu.metadata import NUM_TOKENS
from warmroute_kernels.cpu.simd import amx
from warmroute_kernels.cpu.simd.bfloat16 import Dot, store_operand
from warmroute_kernels.cpu.simd.target import LANES, entry_point
from warmroute_kernels.cpu.simd.tile import PANEL, max_rows, multiply
from warmroute_kernels.cpu.simd.vector import WIDTH, at, load_masked
from warmroute_kernels.cpu.work_stealing import TASK_ID, next_task, try_commit


def pack(weight: torch.Tensor, dot: Dot, arena: Arena) -> NDArray[Any]:
    """Pack [out_features, in_features] into zero-padded panels of [depth, PANEL] pairs."""
    padding = 0, -weight.shape[1] % (2 * amx.SIDE), 0, -len(weight) % PANEL
    weight = weight.bfloat16().contiguous()
    if any(padding):
        weight = torch.nn.functional.pad(weight, padding)
    source = weight.view(torch.int32).unflatten(0, (-1, PANEL)).mT
    memory = arena.allocate(weight.nbytes)
    torch.from_numpy(memory).view(torch.int32).view(source.shape).copy_(source)
    return memory.view(dot.pairs).reshape(source.shape)


@entry_point
def round_rows(ctx: Any, metadata: Any, x: Any, in_features: int, pairs: Any, depth: int) -> None:
    """Round activations into zero-padded rows of `depth` pairs. A task is one token."""
    while next_task(ctx, metadata[NUM_TOKENS]):
        row, target = at(x, ctx[TASK_ID] * in_features), at(pairs, ctx[TASK_ID] * depth)
        for d in range(0, 2 * depth, WIDTH):
            store_operand(pairs, target, d, load_masked(at(row, d), in_features - d))


@entry_point
def matmul(
    ctx: Any,
    metadata: Any,
    pairs: Any,
    depth: int,
    panels: Any,
    bias: Any,
    out: Any,
    out_features: int,
    scratch: Any,
) -> None:
    """out = x @ weight.T + bias, for the outputs of `round_rows(x)` and `pack(weight)`."""
    while next_task(
        ctx, dense.num_tasks(metadata, out_features), dense.straggler_timeout(metadata, 2 * depth)
    ):
        panel, first_row, rows = block = dense.task_block(ctx, metadata, out_features)
        tile_rows = dense.balanced_size(rows, max_rows(panels))
        acc, tiles = dense.thread_scratch(ctx, scratch), -(-rows // tile_rows)
        weights, share = at(panels, panel * depth * PANEL), -(-PANEL // tiles)
        for tile in range(tiles):
            # The last tile overlaps the one before, since AMX is slow to change a tile's height.
            row = min(tile * tile_rows, rows - tile_rows)
            # This tile's share of the next panel. A step may cover two cache lines of it.
            ahead = at(weights, depth * (PANEL + tile * share))
            multiply(
                tile_rows,
                depth,
                (at(pairs, (first_row + row) * depth), depth),
                (weights, PANEL, LANES),
                (at(acc, row * PANEL), PANEL),
                False,
                ((ahead, at(ahead, share // 2)), 4 * share),
            )
        if try_commit(ctx):
            dense.store_panel(block, acc, bias, out, out_features)
