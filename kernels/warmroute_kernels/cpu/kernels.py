"""The Numba kernels behind the common interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu import metadata, rowwise, sampling
from warmroute_kernels.cpu.attention.backend import PagedAttention
from warmroute_kernels.cpu.graph import CpuGraph
from warmroute_kernels.cpu.linear.backend import Matmuls, PackedWeight
from warmroute_kernels.cpu.linear.lora import CpuLoraSlots
from warmroute_kernels.cpu.memory import Floats, cache_zeros
from warmroute_kernels.cpu.mixture import add_mixture
from warmroute_kernels.cpu.recurrent.delta_rule import add_delta_rule
from warmroute_kernels.cpu.recurrent.short_conv import add_short_conv
from warmroute_kernels.cpu.simd.bfloat16 import Dot
from warmroute_kernels.interface import SILU, Activation, Batch, Experts, Heads, Layers, Pages, Pool
from warmroute_kernels.lora import LoraConfig
from warmroute_kernels.state_layout import LayerState
from warmroute_kernels.sync_transfers import SyncTransfers
from warmroute_kernels.weights import Matrix

Metadata: TypeAlias = NDArray[np.int32]

_MIN_GRAPH_TOKENS = 128  # the smallest batch that a graph's buffers are sized for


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
        window_heads: Heads | None = None,
    ) -> None:
        """`threads` may be lowered between steps. With `quantized`, weights are packed as int8.

        With `dot`, it multiplies the other dense weights, and a KV cache of bfloat16.
        """
        self.heads = heads
        self.arithmetic = ""  # empty for float32
        if dot:
            self.arithmetic = str(dot) if kv_dtype == torch.bfloat16 else f"{dot} in matmuls"
        self.threads = self._max_threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        # Start Numba's threads now. They share OpenMP with torch, so starting them later would undo
        # any limit set on torch's threads meanwhile.
        numba.set_num_threads(self.threads)
        self._full = self._windowed = PagedAttention(heads, kv_dtype, self.threads, dot)
        if window_heads:
            self._windowed = PagedAttention(window_heads, kv_dtype, self.threads, dot)
        self.page_bytes, self.window_page_bytes = self._full.page_bytes, self._windowed.page_bytes
        self._matmuls = Matmuls(self.threads, quantized, dot)
        self._capturing: CpuGraph | None = None

    def new_cache(self, pages: int, layers: int = 1) -> Any:
        memory = cache_zeros(layers * self.heads.kv, pages * self.page_bytes // self.heads.kv)
        return self._full.as_cache(memory.reshape(layers, self.heads.kv, pages, -1))

    def as_pool(self, caches: Any) -> Pool:
        return torch.from_numpy(caches.view(np.int32)).flatten(0, 1)

    def new_shared_pool(self, pages: int, page_bytes: int) -> Pool:
        return torch.from_numpy(cache_zeros(1, pages * page_bytes).view(np.int32)).view(
            1, pages, -1
        )

    def layer_cache(self, pool: Pool, offset: int, kv_group: int) -> NDArray[Any]:
        attention = self._attention(kv_group)
        pages = pool[0].view(torch.uint8)[:, offset : offset + attention.page_bytes]
        by_head = pages.view(len(pages), attention.heads.kv, -1).transpose(0, 1)
        return attention.as_cache(by_head.numpy())

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        """In NumPy. torch would wake its threads for each page, and leave them spinning."""
        source_array, target_array = source.numpy(), target.numpy()
        for source_page, target_page in zip(sources.tolist(), targets.tolist(), strict=True):
            target_array[:, target_page] = source_array[:, source_page]

    def pack(self, weight: Matrix, bias: torch.Tensor | None = None) -> PackedWeight:
        return self._matmuls.pack([weight], None if bias is None else bias[None])

    def pack_experts(
        self, weights: Sequence[Matrix], biases: torch.Tensor | None = None
    ) -> PackedWeight:
        return self._matmuls.pack(weights, biases)

    def from_torch(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().contiguous().numpy()

    def constant(self, tensor: torch.Tensor) -> Floats:
        return self.from_torch(tensor)

    def to_torch(self, array: Floats, softcap: float = 0.0) -> torch.Tensor:
        if not softcap:
            return torch.from_numpy(array)
        with self._graph(len(array)) as graph:
            out, cap = graph.buffer(*array.shape), np.array([softcap], np.float32)
            graph.add(rowwise.soft_cap, array, cap, out, out.shape[1])
        return torch.from_numpy(out)

    def plan(self, batch: Batch) -> Metadata:
        return metadata.for_batch(batch, self.heads, self._windowed.heads)

    def capture(self, layers: Layers) -> Layers:
        graph, static_out = CpuGraph(), np.empty(0, np.float32)
        static_in: list[Floats] = []

        def replay(x: Floats, plan: Metadata, *more: Floats) -> Floats:
            nonlocal graph, static_in, static_out
            if len(x) > len(static_out):  # capture again, with larger buffers
                self._capturing = larger = CpuGraph()
                try:
                    rows = max(_MIN_GRAPH_TOKENS, 2 * len(x))
                    new_in = [larger.buffer(rows, array.shape[1]) for array in (x, *more)]
                    new_out = layers(new_in[0], plan, *new_in[1:])
                finally:
                    self._capturing = None
                graph, static_in, static_out = larger, new_in, new_out
            for static, array in zip(static_in, (x, *more), strict=True):
                static[: len(x)] = array
            graph.run(plan, self.threads)
            return static_out[: len(x)]

        return replay

    def linear(self, x: Floats, weight: PackedWeight) -> Floats:
        with self._graph(len(x)) as graph:
            return self._matmuls.multiply(graph, self._matmuls.convert(graph, x, weight), weight)

    def new_adapter_slots(self, config: LoraConfig) -> CpuLoraSlots:
        return CpuLoraSlots(config, self._max_threads)

    def add_lora(self, out: Floats, x: Floats, slots: CpuLoraSlots, layer: int) -> None:
        with self._graph(len(x)) as graph:
            slots.add(graph, out, x, layer)

    def mixture(self, x: Floats, router_logits: Floats, experts: Experts) -> Floats:
        with self._graph(len(x)) as graph:
            return add_mixture(graph, self._matmuls, x, router_logits, experts)

    def add_norm(
        self,
        residual: Floats,
        delta: Floats | None,
        scale: Floats,
        eps: float,
        multipliers: tuple[float, float] = (1.0, 1.0),
    ) -> Floats:
        with self._graph(len(residual)) as graph:
            out = graph.buffer(*residual.shape)
            delta_args = (residual, 0) if delta is None else (delta, 1)
            norm_args = np.array(multipliers, np.float32), scale, np.array([eps])
            graph.add(rowwise.add_norm, residual, *delta_args, *norm_args, out, len(scale))
            return out

    def norm_heads(self, qkv: Floats, scales: Floats, eps: float) -> None:
        with self._graph(len(qkv)) as graph:
            arguments = qkv, qkv.shape[1], scales, *scales.shape, np.array([eps])
            graph.add(rowwise.norm_heads, *arguments)

    def rope_write(
        self,
        qkv: Floats,
        rotations: Floats,
        cache: NDArray[Any] | None,
        plan: Metadata,
        kv_group: int = 0,
        query_scales: Floats | None = None,
    ) -> None:
        attention = self._attention(kv_group)
        with self._graph(plan) as graph:
            attention.rope_write(graph, qkv, rotations, cache, kv_group)
            if query_scales is not None:
                query_width = attention.heads.query * attention.heads.size
                graph.add(rowwise.scale_queries, qkv, qkv.shape[1], query_width, query_scales)

    def attend(
        self,
        qkv: Floats,
        cache: NDArray[Any],
        plan: Metadata,
        window: int,
        kv_group: int = 0,
        scale: float = 0.0,
        softcap: float = 0.0,
        sinks: Floats | None = None,
    ) -> Floats:
        attention = self._attention(kv_group)
        with self._graph(plan) as graph:
            return attention.attend(graph, qkv, cache, window, kv_group, scale, softcap, sinks)

    def act_mul(
        self, gate_up: Floats, activation: Activation = SILU, up: Floats | None = None
    ) -> Floats:
        with self._graph(len(gate_up)) as graph:
            return rowwise.add_act_mul(graph, gate_up, activation, up)

    def short_conv(self, x: Floats, weight: Floats, state: LayerState, plan: Metadata) -> Floats:
        assert metadata.num_states.py_func(plan), "the batch has no state tables"
        with self._graph(plan) as graph:
            return add_short_conv(graph, x, weight, state)

    def delta_rule(
        self, qkv: Floats, gates: Floats, decay: Floats, state: LayerState, plan: Metadata
    ) -> Floats:
        assert metadata.num_states.py_func(plan), "the batch has no state tables"
        with self._graph(plan) as graph:
            return add_delta_rule(graph, qkv, gates, decay, state)

    def gate(
        self, x: Floats, gates: Floats, silu: bool = False, addend: Floats | None = None
    ) -> None:
        with self._graph(len(x)) as graph:
            rowwise.add_gate(graph, x, gates, silu, addend)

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

    def _attention(self, kv_group: int) -> PagedAttention:
        return self._windowed if kv_group else self._full

    @contextmanager
    def _graph(self, work: Metadata | int) -> Iterator[CpuGraph]:
        """Yield the graph being captured, or else a temporary one that runs on exit.

        `work` is the step's metadata, or just a token count if the operation needs no more.
        """
        yield (graph := self._capturing or CpuGraph())
        if not self._capturing:
            plan = metadata.for_num_tokens(work) if isinstance(work, int) else work
            graph.run(plan, self.threads)
