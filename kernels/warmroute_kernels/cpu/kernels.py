"""The Numba kernels behind the common interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu import metadata, rowwise, sampling
from warmroute_kernels.cpu.attention import bfloat16_kv, paged, quantized_kv
from warmroute_kernels.cpu.graph import CpuGraph
from warmroute_kernels.cpu.linear import awq, bfloat16, int8, matmul
from warmroute_kernels.cpu.memory import Arena, aligned_zeros, cache_zeros
from warmroute_kernels.cpu.simd.bfloat16 import Dot
from warmroute_kernels.cpu.simd.int8_tile import GROUP_SIZE
from warmroute_kernels.cpu.simd.tile import PANEL
from warmroute_kernels.cpu.simd.vector import padded_head_dim
from warmroute_kernels.interface import PAGE_SIZE, AWQWeight, Batch, Heads, Layers, Pages, Pool
from warmroute_kernels.quantized_kv import KVQuantFormat
from warmroute_kernels.sync_transfers import SyncTransfers

Floats: TypeAlias = NDArray[np.float32]
Metadata: TypeAlias = NDArray[np.int32]

_MIN_GRAPH_TOKENS = 128  # the smallest batch that a graph's buffers are sized for


@dataclass(frozen=True, slots=True)
class PackedWeight:
    panels: NDArray[Any]
    out_features: int
    bias: Floats
    qparams: Floats | None = None  # scales and offsets, for AWQ weights only


def _thread_scratch(threads: int, size: int) -> Floats:
    """A row of `size` float32 values for each thread."""
    return aligned_zeros(4 * threads * size).view(np.float32).reshape(-1, size)


class CpuKernels(SyncTransfers):
    """The CPU backend. Activations are float32 NumPy arrays: far cheaper per call than tensors."""

    device = torch.device("cpu")

    def __init__(
        self,
        heads: Heads,
        kv_dtype: torch.dtype,
        threads: int,
        quantized: bool = False,
        dot: Dot | None = None,
    ) -> None:
        """`threads` may be lowered between steps. With `quantized`, weights are packed as int8.

        With `dot`, it multiplies the other dense weights, and a KV cache of bfloat16.
        """
        self.heads, self._quantized = heads, quantized
        self._matmul_dot = None if quantized else dot
        self.arithmetic = ""  # empty for float32
        if dot:
            self.arithmetic = str(dot) if kv_dtype == torch.bfloat16 else f"{dot} in matmuls"
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        # Start Numba's threads now. They share OpenMP with torch, so starting them later would undo
        # any limit set on torch's threads meanwhile.
        numba.set_num_threads(self.threads)
        self._cache_dtype = np.dtype(np.uint16 if kv_dtype == torch.float16 else np.float32)
        page_values = PAGE_SIZE * (heads.size + padded_head_dim.py_func(heads.size))
        self.page_bytes = heads.kv * page_values * self._cache_dtype.itemsize
        self._format = KVQuantFormat.of(heads, kv_dtype)
        self._write_kv = None  # the operation that follows RoPE, if RoPE's own cannot do it
        if self._format:
            self._cache_dtype = np.dtype(quantized_kv.CACHE_DTYPES[self._format.bits])
            self.page_bytes = heads.kv * quantized_kv.page_bytes(heads.size, *self._format)
            self._write_kv = quantized_kv.write
        elif dot and kv_dtype == torch.bfloat16:
            self._cache_dtype, self.page_bytes = dot.pairs, heads.kv * page_values * 2
            self._write_kv = bfloat16_kv.write
        self._arena = Arena()
        # Separate buffers: a thread that was descheduled in a matmul may resume and write its
        # scratch while the others are already in a later operation.
        self._matmul_scratch = _thread_scratch(self.threads, matmul.BLOCK_ROWS * PANEL)
        self._dequant_scratch = _thread_scratch(self.threads, awq.MAX_BLOCK_K * PANEL)
        self._attention_scratch = _thread_scratch(self.threads, paged.scratch_size(heads))
        self._capturing: CpuGraph | None = None

    def new_cache(self, pages: int, layers: int = 1) -> Any:
        memory = cache_zeros(layers * self.heads.kv, pages * self.page_bytes // self.heads.kv)
        return memory.view(self._cache_dtype).reshape(layers, self.heads.kv, pages, -1)

    def as_pool(self, caches: Any) -> Pool:
        return torch.from_numpy(caches.view(np.int32)).flatten(0, 1)

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        """In NumPy. torch would wake its threads for each page, and leave them spinning."""
        source_array, target_array = source.numpy(), target.numpy()
        for source_page, target_page in zip(sources.tolist(), targets.tolist(), strict=True):
            target_array[:, target_page] = source_array[:, source_page]

    def pack(
        self, weight: torch.Tensor | AWQWeight, bias: torch.Tensor | None = None
    ) -> PackedWeight:
        out_features = len(weight.codes if isinstance(weight, AWQWeight) else weight)
        float_bias = self.from_torch(torch.zeros(out_features) if bias is None else bias)
        if isinstance(weight, AWQWeight):
            codes, qparams = awq.pack(weight, self._arena)
            return PackedWeight(codes, out_features, float_bias, qparams)
        if self._matmul_dot:
            panels = bfloat16.pack(weight, self._matmul_dot, self._arena)
        else:
            panels = (int8 if self._quantized else matmul).pack(weight, self._arena)
        return PackedWeight(panels, out_features, float_bias)

    def from_torch(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().contiguous().numpy()

    def to_torch(self, array: Floats) -> torch.Tensor:
        return torch.from_numpy(array)

    def plan(self, batch: Batch) -> Metadata:
        return metadata.for_batch(batch, self.heads)

    def capture(self, layers: Layers) -> Layers:
        graph = CpuGraph()
        static_in = static_out = np.empty(0, np.float32)

        def replay(x: Floats, plan: Metadata) -> Floats:
            nonlocal graph, static_in, static_out
            if len(x) > len(static_in):  # capture again, with larger buffers
                self._capturing = larger = CpuGraph()
                try:
                    new_in = larger.buffer(max(_MIN_GRAPH_TOKENS, 2 * len(x)), x.shape[1])
                    new_out = layers(new_in, plan)
                finally:
                    self._capturing = None
                graph, static_in, static_out = larger, new_in, new_out
            static_in[: len(x)] = x
            graph.run(plan, self.threads)
            return static_out[: len(x)]

        return replay

    def linear(self, x: Floats, weight: PackedWeight) -> Floats:
        (rows, in_features), panels = x.shape, weight.panels
        with self._graph(rows) as graph:
            out = graph.buffer(rows, weight.out_features)
            output_args = weight.bias, out, weight.out_features, self._matmul_scratch
            if (qparams := weight.qparams) is not None:
                group_size = in_features // qparams.shape[1]
                weight_args = panels, qparams, group_size, self._dequant_scratch
                graph.add(awq.matmul, x, in_features, *weight_args, *output_args)
                return out
            if self._matmul_dot:
                depth = panels.shape[1]
                pairs = graph.buffer(rows, depth, panels.dtype)
                graph.add(bfloat16.round_rows, x, in_features, pairs, depth)
                graph.add(bfloat16.matmul, pairs, depth, panels, *output_args)
                return out
            if not self._quantized:
                graph.add(matmul.matmul, x, in_features, panels, panels.shape[2], *output_args)
                return out
            groups = panels.shape[1]
            quantized = (
                graph.buffer(rows, groups * GROUP_SIZE, np.int8),
                graph.buffer(rows, groups),
                graph.buffer(rows, groups, np.int32),
            )
            graph.add(int8.quantize, x, in_features, *quantized)
            graph.add(int8.matmul, *quantized, groups, panels, *output_args)
            return out

    def add_norm(self, residual: Floats, delta: Floats | None, scale: Floats, eps: float) -> Floats:
        with self._graph(len(residual)) as graph:
            out = graph.buffer(*residual.shape)
            delta_args = (residual, 0) if delta is None else (delta, 1)
            graph.add(
                rowwise.add_norm, residual, *delta_args, scale, np.array([eps]), out, len(scale)
            )
            return out

    def norm_heads(self, qkv: Floats, scales: Floats, eps: float) -> None:
        with self._graph(len(qkv)) as graph:
            arguments = qkv, qkv.shape[1], scales, *scales.shape, np.array([eps])
            graph.add(rowwise.norm_heads, *arguments)

    def rope_write(
        self, qkv: Floats, rotations: Floats, cache: NDArray[Any], plan: Metadata
    ) -> None:
        with self._graph(plan) as graph:
            heads = self.heads
            qkv_args = qkv, qkv.shape[1]
            cache_args = cache, np.array(cache.shape)
            if self._write_kv:
                graph.add(rowwise.rope, *qkv_args, rotations, heads.size, heads.query + heads.kv)
                graph.add(self._write_kv, *qkv_args, heads.size, *cache_args)
            else:
                graph.add(rowwise.rope_write, *qkv_args, rotations, heads.size, *cache_args)

    def attend(self, qkv: Floats, cache: NDArray[Any], plan: Metadata, window: int) -> Floats:
        heads, scratch = self.heads, self._attention_scratch
        with self._graph(plan) as graph:
            out = graph.buffer(len(qkv), heads.query * heads.size)
            arguments = qkv, cache, np.array(cache.shape), heads.group, heads.size, window
            graph.add(paged.attend, *arguments, scratch, scratch.shape[1], out)
            return out

    def silu_mul(self, gate_up: Floats) -> Floats:
        with self._graph(len(gate_up)) as graph:
            out = graph.buffer(len(gate_up), gate_up.shape[1] // 2)
            graph.add(rowwise.silu_mul, gate_up, out, out.shape[1])
            return out

    def argmax(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(rows.numpy().argmax(-1))  # NumPy vectorizes it, and torch does not

    def edit_logits(self, logits: torch.Tensor, starts: NDArray[np.int32], edits: Floats) -> None:
        values, (tokens, bias, penalty, offset) = logits.numpy(), edits.T
        index = np.repeat(np.arange(len(values)), np.diff(starts)), tokens.astype(np.int64)
        with np.errstate(all="ignore"):  # the sampler finds logits that are not finite
            x = values[index] + bias
            values[index] = np.where(x > 0, x / penalty, x * penalty) + offset

    def draw(self, logits: torch.Tensor, draws: NDArray[np.float64]) -> torch.Tensor:
        out = np.empty(len(draws), np.int64)
        with self._graph(len(draws)) as graph:
            graph.add(sampling.draw, logits.numpy(), logits.shape[1], draws, out)
        return torch.from_numpy(out)

    @contextmanager
    def _graph(self, work: Metadata | int) -> Iterator[CpuGraph]:
        """Yield the graph being captured, or else a temporary one that runs on exit.

        `work` is the step's metadata, or just a token count if the operation needs no more.
        """
        yield (graph := self._capturing or CpuGraph())
        if not self._capturing:
            plan = metadata.for_num_tokens(work) if isinstance(work, int) else work
            graph.run(plan, self.threads)
