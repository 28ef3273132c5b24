"""One kind of layer's pages, and the operations that write and read them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu import rowwise
from warmroute_kernels.cpu.attention import bfloat16_kv, paged, quantized_kv
from warmroute_kernels.cpu.attention.layout import cache_arguments
from warmroute_kernels.cpu.graph import CpuGraph
from warmroute_kernels.cpu.memory import Floats, thread_scratch
from warmroute_kernels.cpu.simd.bfloat16 import Dot
from warmroute_kernels.cpu.simd.vector import padded_head_dim
from warmroute_kernels.interface import PAGE_SIZE, Heads
from warmroute_kernels.quantized_kv import KVQuantFormat


class PagedAttention:
    def __init__(self, heads: Heads, kv_dtype: torch.dtype, threads: int, dot: Dot | None) -> None:
        self.heads = heads
        self._format = KVQuantFormat.of(heads, kv_dtype)
        self._dtype = np.dtype(np.uint16 if kv_dtype == torch.float16 else np.float32)
        page_values = PAGE_SIZE * (heads.size + padded_head_dim.py_func(heads.size))
        head_bytes = page_values * self._dtype.itemsize
        self._write_kv = None  # the operation that follows RoPE, if RoPE's own cannot do it
        if self._format:
            self._dtype = np.dtype(quantized_kv.CACHE_DTYPES[self._format.bits])
            head_bytes = quantized_kv.page_bytes(heads.size, self._format.bits, self._format.groups)
            self._write_kv = quantized_kv.write
        elif dot and kv_dtype == torch.bfloat16:
            self._dtype, head_bytes = dot.pairs, page_values * 2
            self._write_kv = bfloat16_kv.write
        self.page_bytes: int = heads.kv * head_bytes
        self._scratch = thread_scratch(threads, paged.scratch_size(heads))
        self._no_sinks = np.full(heads.query, paged.NO_SINK, np.float32)

    def as_cache(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """View bytes, whose last axis is one KV head's page, as the elements of pages."""
        return memory.view(self._dtype)

    def rope_write(
        self,
        graph: CpuGraph,
        qkv: Floats,
        rotations: Floats,
        cache: NDArray[Any] | None,
        kv_group: int,
    ) -> None:
        heads, rows = self.heads, (qkv, qkv.shape[1])
        rotary = rotations, rotations.shape[1]
        if cache is None:
            return graph.add(rowwise.rope, *rows, *rotary, heads.size, heads.query)
        pages = cache_arguments(cache, kv_group, heads, self._format)
        if not self._write_kv:
            return graph.add(rowwise.rope_write, *rows, *rotary, *pages)
        graph.add(rowwise.rope, *rows, *rotary, heads.size, heads.query + heads.kv)
        graph.add(self._write_kv, *rows, *pages)

    def attend(
        self,
        graph: CpuGraph,
        qkv: Floats,
        cache: NDArray[Any],
        window: int,
        kv_group: int,
        scale: float,
        softcap: float,
        sinks: Floats | None,
    ) -> Floats:
        heads, scratch = self.heads, (self._scratch, self._scratch.shape[1])
        out = graph.buffer(len(qkv), heads.query * heads.size)
        pages = cache_arguments(cache, kv_group, heads, self._format)
        factors = np.array([scale or 1 / np.sqrt(heads.size), softcap], np.float32)
        scoring = window, factors, self._no_sinks if sinks is None else sinks
        graph.add(paged.attend, qkv, qkv.shape[1], *pages, *scoring, *scratch, out)
        return out
