"""The Triton kernels behind the common interface. Plain matrix products are cuBLAS's."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import triton
from numpy.typing import NDArray
from torch import Tensor

from warmroute_kernels.gpu import (
    attention,
    awq,
    pages,
    quantized_kv,
    rowwise,
    sampling,
    schedule,
    transfers,
)
from warmroute_kernels.gpu.cascade import find_groups
from warmroute_kernels.gpu.graphs import GpuPlan, Graphs, graph_sizes
from warmroute_kernels.gpu.tiles import Tiles, choose_tiles, padded_size
from warmroute_kernels.interface import (
    AWQWeight,
    Batch,
    Download,
    Heads,
    Layers,
    Pages,
    Pool,
    Weight,
)
from warmroute_kernels.reference import TorchKernels

_ROW_VALUES = 2048  # for a program of a row-wise kernel
_MERGE_PROGRAMS = 128
_EDITS = 512  # that a program makes at once
_REGISTERS = 255  # left to itself, the assembler spills to fit more programs


class GpuKernels(TorchKernels):
    overlaps = True

    def __init__(
        self,
        heads: Heads,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        device: torch.device,
        graph_tokens: int = 0,
        cascade: bool = True,
        tiles: Tiles | None = None,
    ) -> None:
        """Steps of up to `graph_tokens` run as CUDA graphs, as far as their table goes."""
        super().__init__(heads, dtype, kv_dtype, device)
        self._tiles = tiles or choose_tiles(
            heads, max(dtype.itemsize, kv_dtype.itemsize), bool(self.format), device
        )
        self._sizes, self._cascade = graph_sizes(graph_tokens), cascade
        self._uploads = torch.cuda.Stream()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return transfers.upload(array, self.device, self._uploads)

    def download(self, tensors: list[Tensor]) -> Download:
        return transfers.PinnedDownload(tensors)

    def new_host_pool(self, shape: tuple[int, int, int]) -> Pool:
        if (pool := torch.empty(shape, dtype=torch.int32)).numel():
            pages.pin(pool)
        return pool

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        pages.copy_pages(source, target, self.upload(np.stack([sources, targets], 1)))

    def plan(self, batch: Batch) -> GpuPlan:
        tokens = len(batch.positions)
        size = next((size for size in self._sizes if size >= tokens), tokens)
        groups = find_groups(batch, self._tiles, self.heads.group) if self._cascade else []
        host = schedule.lay_out(batch, groups, self._tiles, size)
        step = self.upload(host)
        if batch.shifts is not None:
            step[schedule.HEADER :: 2][:tokens].add_(batch.shifts)
        counts = (host.item(at) for at in (schedule.NARROW, schedule.WIDE, schedule.MERGES))
        return GpuPlan(step, size, tuple(min(count, 65535) for count in counts))  # CUDA's most

    def capture(self, layers: Layers) -> Layers:
        def idle(size: int) -> GpuPlan:
            narrow, wide = self._tiles
            programs = (
                min(size, 256) + min(size, schedule.WAVES) * narrow.programs,
                max(wide.programs, size // wide.tokens),
            )
            step = self.upload(schedule.empty_step(size))
            return GpuPlan(step, size, (*programs, min(size, _MERGE_PROGRAMS)))

        return Graphs(layers, self._sizes, idle)

    def pack(self, weight: Tensor | AWQWeight, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else self.from_torch(bias)
        if isinstance(weight, AWQWeight):
            return awq.pack(weight, bias, self.device)
        return self.from_torch(weight), bias

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return awq.linear(x, weight) if isinstance(weight, awq.Packed) else F.linear(x, *weight)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: Tensor, eps: float) -> Tensor:
        (tokens, width), out = residual.shape, torch.empty_like(residual)
        programs, rows, padded = _row_shape(tokens, width)
        rowwise.add_norm[(programs,)](
            *(residual, delta, scale, out, tokens, eps, width, rows, padded),
            num_warps=min(16, rows * padded // 512),
        )
        return out

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        size = self.heads.size
        heads = qkv.shape[1] // size
        programs, *shape = _row_shape(len(qkv) * heads, size)
        rowwise.norm_heads[(programs,)](
            qkv, scales, len(qkv) * heads, eps, heads, len(scales), size, *shape
        )

    def rope_write(self, qkv: Tensor, rotations: Tensor, cache: Tensor, plan: GpuPlan) -> None:
        heads, rows = self.heads, qkv.numel() // self.heads.size
        programs, *shape = _row_shape(rows, heads.size // 2, _ROW_VALUES // 2)
        plain = None if self.format else cache
        rowwise.rope_write[(programs,)](
            qkv, rotations, plain, plan.step, rows, heads.query, heads.kv, heads.size // 2, *shape
        )
        if self.format:
            rows, pairs = len(qkv) * 2 * heads.kv * self.format.groups, heads.size // 2
            programs, *shape = _row_shape(rows, pairs // self.format.groups, _ROW_VALUES // 2)
            quantized_kv.write[(programs,)](
                qkv, cache, plan.step, rows, heads.query, heads.kv, heads.size, *self.format, *shape
            )

    def attend(self, qkv: Tensor, cache: Tensor, plan: GpuPlan, window: int) -> Tensor:
        heads, padded = self.heads, padded_size(self.heads)
        out = qkv.new_empty(len(qkv), heads.query * heads.size)
        # Always the most, so that the memory measured at start-up is enough for any step.
        shape = schedule.max_partials(len(qkv), self._tiles), heads.query
        partials = qkv.new_empty(*shape, heads.size, dtype=torch.float32)
        results = plan.step, out, partials, partials.new_empty(shape)
        scale = math.log2(math.e) / math.sqrt(heads.size)
        *programs, merges = plan.programs
        kinds = zip((schedule.NARROW, schedule.WIDE), self._tiles, programs, strict=True)
        for tasks, tile, count in kinds:
            if count:
                attention.attend[heads.kv, count](
                    *(qkv, cache, *results, tasks, scale, window),
                    *(heads.kv, heads.group, heads.size, tile.rows, tile.keys, padded),
                    *(self.format or (0, 0)),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    maxnreg=_REGISTERS,
                )
        if merges:
            attention.merge[heads.query, merges](*results, heads.query, heads.size, 16, padded)
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        tokens, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        programs, rows, columns = _row_shape(tokens, min(width, _ROW_VALUES))
        rowwise.silu_mul[programs, -(-width // columns)](gate_up, out, tokens, width, rows, columns)
        return out

    def edit_logits(
        self, logits: Tensor, starts: NDArray[np.int32], edits: NDArray[np.float32]
    ) -> None:
        tables = self.upload(starts), self.upload(edits)
        sampling.edit[(len(logits),)](logits, *tables, logits.shape[1], _EDITS)

    def draw(self, logits: Tensor, draws: NDArray[np.float64]) -> Tensor:
        rules = self.upload(draws.astype(np.float32))
        out, vocab = logits.new_empty(len(draws), dtype=torch.int64), logits.shape[1]
        block = min(4096, triton.next_power_of_2(vocab))
        sampling.draw[(len(draws),)](logits, rules, out, vocab, block, num_warps=16, maxnreg=128)
        return out


def _row_shape(rows: int, width: int, values: int = _ROW_VALUES) -> tuple[int, int, int]:
    """The programs, the rows of each, and the width as a power of two."""
    padded = 1 << (width - 1).bit_length()
    each = max(1, values // padded)
    return -(-rows // each), each, padded
