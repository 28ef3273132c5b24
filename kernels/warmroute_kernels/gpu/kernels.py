"""The Triton kernels behind the common interface. Unquantized matmuls go to cuBLAS."""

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
from warmroute_kernels.gpu.cascade import find_shared_prefixes
from warmroute_kernels.gpu.graphs import CudaGraphRunner, GpuPlan, graph_sizes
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

_ELEMENTS_PER_PROGRAM = 2048  # in the row-wise kernels
_MERGE_PROGRAMS = 128
_EDIT_BLOCK = 512  # logit edits per loop iteration
_MAX_REGISTERS = 255  # without this, ptxas spills registers to raise occupancy


class GpuKernels(TorchKernels):
    is_async = True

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
        """Steps of up to `graph_tokens` tokens run as CUDA graphs, if a capture size holds them."""
        super().__init__(heads, dtype, kv_dtype, device)
        self._tiles = tiles or choose_tiles(
            heads, max(dtype.itemsize, kv_dtype.itemsize), bool(self.format), device
        )
        self._graph_sizes, self._cascade = graph_sizes(graph_tokens), cascade
        self._upload_stream = torch.cuda.Stream()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return transfers.upload(array, self.device, self._upload_stream)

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
        size = next((size for size in self._graph_sizes if size >= tokens), tokens)
        prefixes = (
            find_shared_prefixes(batch, self._tiles, self.heads.group) if self._cascade else []
        )
        host = schedule.build_metadata(batch, prefixes, self._tiles, size)
        metadata = self.upload(host)
        if batch.position_offsets is not None:
            metadata[schedule.HEADER_SIZE :: 2][:tokens].add_(batch.position_offsets)
        counts = (host.item(field) for field in (schedule.NARROW, schedule.WIDE, schedule.MERGES))
        # CUDA limits a grid's second axis to 65535.
        return GpuPlan(metadata, size, tuple(min(count, 65535) for count in counts))

    def capture(self, layers: Layers) -> Layers:
        def dummy_plan(size: int) -> GpuPlan:
            narrow, wide = self._tiles
            narrow_programs = min(size, 256) + min(size, schedule.WAVES) * narrow.programs
            wide_programs = max(wide.programs, size // wide.tokens)
            merge_programs = min(size, _MERGE_PROGRAMS)
            metadata = self.upload(schedule.padding_metadata(size))
            return GpuPlan(metadata, size, (narrow_programs, wide_programs, merge_programs))

        return CudaGraphRunner(layers, self._graph_sizes, dummy_plan)

    def pack(self, weight: Tensor | AWQWeight, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else self.from_torch(bias)
        if isinstance(weight, AWQWeight):
            return awq.pack(weight, bias, self.device)
        return self.from_torch(weight), bias

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, awq.PackedAWQWeight):
            return awq.linear(x, weight)
        return F.linear(x, *weight)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: Tensor, eps: float) -> Tensor:
        (tokens, width), out = residual.shape, torch.empty_like(residual)
        programs, rows, padded = _rowwise_launch(tokens, width)
        rowwise.add_norm[(programs,)](
            *(residual, delta, scale, out, tokens, eps, width, rows, padded),
            num_warps=min(16, rows * padded // 512),
        )
        return out

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        size = self.heads.size
        heads = qkv.shape[1] // size
        programs, *shape = _rowwise_launch(len(qkv) * heads, size)
        rowwise.norm_heads[(programs,)](
            qkv, scales, len(qkv) * heads, eps, heads, len(scales), size, *shape
        )

    def rope_write(self, qkv: Tensor, rotations: Tensor, cache: Tensor, plan: GpuPlan) -> None:
        heads, rows = self.heads, qkv.numel() // self.heads.size
        programs, *shape = _rowwise_launch(rows, heads.size // 2, _ELEMENTS_PER_PROGRAM // 2)
        unquantized_cache = None if self.format else cache
        rowwise.rope_write[(programs,)](
            qkv,
            rotations,
            unquantized_cache,
            plan.metadata,
            rows,
            heads.query,
            heads.kv,
            heads.size // 2,
            *shape,
        )
        if self.format:
            rows, pairs = len(qkv) * 2 * heads.kv * self.format.groups, heads.size // 2
            programs, *shape = _rowwise_launch(
                rows, pairs // self.format.groups, _ELEMENTS_PER_PROGRAM // 2
            )
            quantized_kv.write[(programs,)](
                qkv,
                cache,
                plan.metadata,
                rows,
                heads.query,
                heads.kv,
                heads.size,
                *self.format,
                *shape,
            )

    def attend(self, qkv: Tensor, cache: Tensor, plan: GpuPlan, window: int) -> Tensor:
        heads, padded = self.heads, padded_size(self.heads)
        out = qkv.new_empty(len(qkv), heads.query * heads.size)
        # Always allocate for the worst case, so that memory profiling at start-up covers any step.
        shape = schedule.max_partials(len(qkv), self._tiles), heads.query
        partial_out = qkv.new_empty(*shape, heads.size, dtype=torch.float32)
        partial_lse = partial_out.new_empty(shape)
        results = plan.metadata, out, partial_out, partial_lse
        scale = math.log2(math.e) / math.sqrt(heads.size)
        *programs, merge_programs = plan.programs
        kinds = zip((schedule.NARROW, schedule.WIDE), self._tiles, programs, strict=True)
        for task_list, tile, count in kinds:
            if count:
                attention.attend[heads.kv, count](
                    *(qkv, cache, *results, task_list, scale, window),
                    *(heads.kv, heads.group, heads.size, tile.rows, tile.keys, padded),
                    *(self.format or (0, 0)),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    maxnreg=_MAX_REGISTERS,
                )
        if merge_programs:
            attention.merge[heads.query, merge_programs](
                *results, heads.query, heads.size, 16, padded
            )
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        tokens, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        programs, rows, columns = _rowwise_launch(tokens, min(width, _ELEMENTS_PER_PROGRAM))
        rowwise.silu_mul[programs, -(-width // columns)](gate_up, out, tokens, width, rows, columns)
        return out

    def edit_logits(
        self, logits: Tensor, starts: NDArray[np.int32], edits: NDArray[np.float32]
    ) -> None:
        tables = self.upload(starts), self.upload(edits)
        sampling.edit[(len(logits),)](logits, *tables, logits.shape[1], _EDIT_BLOCK)

    def draw(self, logits: Tensor, draws: NDArray[np.float64]) -> Tensor:
        params = self.upload(draws.astype(np.float32))
        out, vocab = logits.new_empty(len(draws), dtype=torch.int64), logits.shape[1]
        block = min(4096, triton.next_power_of_2(vocab))
        sampling.draw[(len(draws),)](logits, params, out, vocab, block, num_warps=16, maxnreg=128)
        return out


def _rowwise_launch(
    rows: int, width: int, elements: int = _ELEMENTS_PER_PROGRAM
) -> tuple[int, int, int]:
    """Return the grid size, the rows per program, and the width padded to a power of two."""
    padded = 1 << (width - 1).bit_length()
    rows_per_program = max(1, elements // padded)
    return -(-rows // rows_per_program), rows_per_program, padded
