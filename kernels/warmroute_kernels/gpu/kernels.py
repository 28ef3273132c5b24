"""The Triton kernels behind the common interface. Plain linear layers go to cuBLAS."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import triton
from numpy.typing import NDArray
from torch import Tensor

from warmroute_kernels.gpu import (
    attention,
    pages,
    quantized_kv,
    rowwise,
    sampling,
    schedule,
    transfers,
)
from warmroute_kernels.gpu.cascade import find_shared_prefixes
from warmroute_kernels.gpu.graphs import CudaGraphRunner, GpuPlan, graph_sizes
from warmroute_kernels.gpu.linear_attention import launches, tasks
from warmroute_kernels.gpu.lora import GpuLoraSlots
from warmroute_kernels.gpu.matmul import packing, products
from warmroute_kernels.gpu.tiles import Tiles, choose_tiles, delta_case, delta_shape, padded_size
from warmroute_kernels.interface import (
    SILU,
    Activation,
    Batch,
    Download,
    Experts,
    Heads,
    Layers,
    Pages,
    PageTables,
    Pool,
    Weight,
)
from warmroute_kernels.lora import LoraConfig
from warmroute_kernels.reference import TorchKernels
from warmroute_kernels.state_layout import LayerState
from warmroute_kernels.weights import Matrix, QuantizedWeight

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
        window_heads: Heads | None = None,
    ) -> None:
        """Steps of up to `graph_tokens` tokens run as CUDA graphs, if a capture size holds them."""
        super().__init__(heads, dtype, kv_dtype, device, window_heads)
        value_bytes = max(dtype.itemsize, kv_dtype.itemsize)
        # For KV group 0, and for the others if there are any.
        self._tiles = [
            tiles or choose_tiles(shape, value_bytes, bool(self.format), device)
            for shape in filter(None, (heads, window_heads))
        ]
        self.delta_shape = delta_shape(delta_case(dtype, device))
        self._graph_sizes, self._cascade = graph_sizes(graph_tokens), cascade
        self._upload_stream = torch.cuda.Stream()
        self._step_metadata: Tensor | None = None  # while captured layers run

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

    def to_torch(self, array: Tensor, softcap: float = 0.0) -> Tensor:
        if not softcap:
            return array.float()
        (tokens, width), out = array.shape, torch.empty_like(array, dtype=torch.float32)
        grid, *block = rowwise.elementwise_shape(tokens, width)
        rowwise.cap_logits[grid](array, out, tokens, softcap, width, *block)
        return out

    def plan(self, batch: Batch) -> GpuPlan:
        uncut = np.zeros(len(batch.starts) - 1, np.int32)
        plan = self._plan(batch, PageTables(uncut, batch.table_starts, batch.pages[None]), 0)
        if batch.window_tables:
            return plan._replace(window=self._plan(batch, batch.window_tables, 1))
        return plan

    def _plan(self, batch: Batch, tables: PageTables, kv_group: int) -> GpuPlan:
        tokens, tiles = len(batch.positions), self._tiles[kv_group]
        size = next((size for size in self._graph_sizes if size >= tokens), tokens)
        gqa_size = self.shape_of(kv_group)[0].group
        prefixes = find_shared_prefixes(batch, tables, tiles, gqa_size) if self._cascade else []
        host = schedule.build_metadata(batch, tables, prefixes, tiles, size)
        if batch.state_tables and not kv_group:
            host = tasks.with_state_tasks(host, batch, self.delta_shape.chunk)
        metadata = self.upload(host)
        if batch.position_offsets is not None:
            metadata[schedule.HEADER_SIZE :: 2][:tokens].add_(batch.position_offsets)
        fields = schedule.NARROW, schedule.WIDE, schedule.MERGES, *schedule.STATE_LISTS
        # CUDA limits a grid's second axis to 65535.
        counts = tuple(min(host.item(field), 65535) for field in fields)
        return GpuPlan(metadata, size, counts[:3], state_programs=counts[3:])

    def capture(self, layers: Layers) -> Layers:
        def dummy_plan(size: int) -> GpuPlan:
            metadata, plan = self.upload(schedule.padding_metadata(size)), None
            for narrow, wide in reversed(self._tiles):
                narrow_programs = min(size, 256) + min(size, schedule.WAVES) * narrow.programs
                wide_programs = max(wide.programs, size // wide.tokens)
                programs = narrow_programs, wide_programs, min(size, _MERGE_PROGRAMS)
                plan = GpuPlan(metadata, size, programs, plan, tasks.graph_programs(size))
            assert plan
            return plan

        def run_layers(x: Tensor, plan: GpuPlan, *more: Tensor) -> Tensor:
            self._step_metadata = plan.metadata
            try:
                result: Tensor = layers(x, plan, *more)
            finally:
                self._step_metadata = None
            return result

        return CudaGraphRunner(run_layers, self._graph_sizes, dummy_plan)

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weight:
        if isinstance(weight, QuantizedWeight):
            return packing.pack([weight], bias, self.dtype, self.device)
        return self.from_torch(weight), None if bias is None else self.from_torch(bias)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, packing.PackedMatrices):
            return products.linear(x, weight)
        return F.linear(x, *weight)

    def new_adapter_slots(self, config: LoraConfig) -> GpuLoraSlots:
        return GpuLoraSlots(config, self.device, self.upload)

    def add_lora(self, out: Tensor, x: Tensor, slots: GpuLoraSlots, layer: int) -> None:
        slots.add(out, x, layer)

    def pack_experts(self, weights: Sequence[Matrix], biases: Tensor | None = None) -> Weight:
        if any(isinstance(w, QuantizedWeight) and w.input_order is not None for w in weights):
            raise ValueError("an expert's matrix cannot have an input order")
        return packing.pack(weights, biases, self.dtype, self.device)

    def mixture(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        return products.mixture(x, router_logits, experts, self._step_metadata)

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        scale: Tensor,
        eps: float,
        multipliers: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        (tokens, width), out = residual.shape, torch.empty_like(residual)
        programs, rows, padded = rowwise.launch_shape(tokens, width)
        rowwise.add_norm[(programs,)](
            *(residual, delta, scale, out, tokens, *multipliers, eps, width, rows, padded),
            num_warps=min(16, rows * padded // 512),
        )
        return out

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        normed, size = scales.shape
        heads = qkv.shape[1] // size
        programs, *shape = rowwise.launch_shape(len(qkv) * heads, size)
        rowwise.norm_heads[(programs,)](
            qkv, scales, len(qkv) * heads, eps, heads, normed, size, *shape
        )

    def rope_write(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Tensor | None,
        plan: GpuPlan,
        kv_group: int = 0,
        query_scales: Tensor | None = None,
    ) -> None:
        (heads, kv_format), (plan, table_row) = self.shape_of(kv_group), _plan_of(plan, kv_group)
        kv_heads, page_stride = (0, 0) if cache is None else (heads.kv, cache.stride(0))
        rows, pairs = qkv.numel() // heads.size, heads.size // 2
        programs, *shape = rowwise.launch_shape(rows, pairs, arrays=2)
        rowwise.rope_write[(programs,)](
            *(qkv, rotations, None if kv_format else cache, query_scales, plan.metadata, rows),
            *(
                table_row,
                page_stride,
                heads.query,
                kv_heads,
                pairs,
                rotations.shape[1] // 2,
                *shape,
            ),
        )
        if kv_format and cache is not None:
            rows, pairs = len(qkv) * 2 * heads.kv * kv_format.groups, pairs // kv_format.groups
            programs, *shape = rowwise.launch_shape(rows, pairs, arrays=2)
            quantized_kv.write[(programs,)](
                *(qkv, cache, plan.metadata, rows, table_row, page_stride),
                *(heads.query, heads.kv, heads.size, *kv_format, *shape),
            )

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        plan: GpuPlan,
        window: int,
        kv_group: int = 0,
        scale: float = 0.0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (heads, kv_format), (plan, table_row) = self.shape_of(kv_group), _plan_of(plan, kv_group)
        tiles, padded = self._tiles[min(kv_group, 1)], padded_size(heads)
        out = qkv.new_empty(len(qkv), heads.query * heads.size)
        # Always allocate for the worst case, so that memory profiling at start-up covers any step.
        shape = schedule.max_partials(len(qkv), tiles), heads.query
        partial_out = qkv.new_empty(*shape, heads.size, dtype=torch.float32)
        partial_lse = partial_out.new_empty(shape)
        results = plan.metadata, out, partial_out, partial_lse, sinks
        scoring = math.log2(math.e) * (scale or heads.size**-0.5), softcap, window
        strides = qkv.shape[1] // heads.size, cache.stride(0)
        *programs, merge_programs = plan.programs
        kinds = zip((schedule.NARROW, schedule.WIDE), tiles, programs, strict=True)
        for task_list, tile, count in kinds:
            if count:
                attention.attend[heads.kv, count](
                    *(qkv, cache, *results, table_row, task_list, *scoring, *strides),
                    *(heads.kv, heads.group, heads.size, tile.rows, tile.keys, padded),
                    *(kv_format or (0, 0, False)),
                    num_warps=tile.warps,
                    num_stages=tile.stages,
                    maxnreg=_MAX_REGISTERS,
                )
        if merge_programs:
            attention.merge[heads.query, merge_programs](
                *results, heads.query, heads.size, 16, padded
            )
        return out

    def act_mul(
        self, gate_up: Tensor, activation: Activation = SILU, up: Tensor | None = None
    ) -> Tensor:
        up = gate_up[:, gate_up.shape[1] // 2 :] if up is None else up
        (tokens, width), out = up.shape, gate_up.new_empty(up.shape)
        grid, *block = rowwise.elementwise_shape(tokens, width)
        strides = gate_up.stride(0), up.stride(0)
        rowwise.act_mul[grid](gate_up, up, out, tokens, *strides, *activation, width, *block)
        return out

    def short_conv(self, x: Tensor, weight: Tensor, state: LayerState, plan: GpuPlan) -> Tensor:
        return launches.short_conv(x, weight, state, plan)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, state: LayerState, plan: GpuPlan
    ) -> Tensor:
        return launches.delta_rule(qkv, gates, decay, state, plan, self.delta_shape)

    def gate(
        self, x: Tensor, gates: Tensor, silu: bool = False, addend: Tensor | None = None
    ) -> None:
        (tokens, width), one_gate = x.shape, gates.shape[1] == 1
        grid, *block = rowwise.elementwise_shape(tokens, width)
        rowwise.apply_gate[grid](
            x, gates, addend, tokens, gates.stride(0), one_gate, silu, width, *block
        )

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


def _plan_of(plan: GpuPlan, kv_group: int) -> tuple[GpuPlan, int]:
    """A KV group's plan, and its row among that plan's page tables."""
    if not kv_group:
        return plan, 0
    assert plan.window
    return plan.window, kv_group - 1
