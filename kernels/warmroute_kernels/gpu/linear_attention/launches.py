"""Launches the recurrent layers' kernels."""

import math

import torch
import triton
from torch import Tensor

from warmroute_kernels.gpu.graphs import GpuPlan
from warmroute_kernels.gpu.linear_attention import chunked, conv, recurrent
from warmroute_kernels.gpu.linear_attention.tasks import MAX_SHORT_TOKENS
from warmroute_kernels.gpu.tiles import DeltaShape
from warmroute_kernels.state_layout import LayerState

_CONV_CHANNELS, _CONV_ELEMENTS = 512, 4096  # in a program's block
_MAX_REGISTERS = 255  # without this, ptxas spills registers to raise occupancy


def short_conv(x: Tensor, weight: Tensor, state: LayerState, plan: GpuPlan) -> Tensor:
    (width, channels), (short, long, chunks) = weight.shape, plan.state_programs
    out = x.new_empty(len(x), channels)
    block = math.gcd(_CONV_CHANNELS, channels, state.heads.tile_floats)
    conv.short_conv[channels // block, max(short, long, chunks)](
        *(x, weight, out, plan.metadata, *_pages(state, state.heads.matrix_tiles)),
        *(x.stride(0), channels, width, max(MAX_SHORT_TOKENS, width - 1)),
        *(_CONV_ELEMENTS // block, block),
        maxnreg=_MAX_REGISTERS,
    )
    return out


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Tensor, state: LayerState, plan: GpuPlan, shape: DeltaShape
) -> Tensor:
    heads, (short, long, chunks) = state.heads, plan.state_programs
    sizes = heads.key, heads.value, heads.key_size, heads.value_size, _padded(heads.key_size)
    out = qkv.new_empty(len(qkv), heads.value * heads.value_size)
    # These go by token and are always allocated, so memory profiling at start-up covers any step.
    rows = len(qkv), heads.value
    operand = torch.float32 if qkv.dtype == torch.float32 else torch.bfloat16
    matrices = qkv.new_empty(*rows, chunked.NUM_MATRICES, shape.chunk, dtype=operand)
    factors = qkv.new_empty(*rows, chunked.NUM_FACTORS, dtype=torch.float32)
    if short:
        recurrent.recur[heads.matrix_tiles, short](
            *(qkv, gates, decay, out, plan.metadata, *_pages(state), gates.stride(0), *sizes),
            num_warps=shape.recur_warps,
        )
    if long:
        chunked.solve[heads.value, chunks](
            *(qkv, gates, decay, matrices, factors, plan.metadata),
            *(gates.stride(0), *sizes, shape.chunk),
            num_warps=shape.solve_warps,
            num_stages=1,
            maxnreg=_MAX_REGISTERS,
        )
        chunked.scan[heads.matrix_tiles, long](
            *(qkv, matrices, factors, out, plan.metadata, *_pages(state)),
            *(*sizes, _padded(heads.tile_columns), shape.chunk),
            num_warps=shape.scan_warps,
            num_stages=shape.scan_stages,
            maxnreg=_MAX_REGISTERS,
        )
    return out


def _pages(state: LayerState, tile: int = 0) -> tuple[Tensor, int, int, int, int]:
    """The arguments that locate a layer's tiles, from this one on."""
    layout = state.pool.stride(0), state.tiles_per_page, state.heads.tile_floats
    return state.pool, state.first_tile + tile, *layout


def _padded(size: int) -> int:
    """To a size that `tl.dot` takes."""
    return max(16, int(triton.next_power_of_2(size)))
