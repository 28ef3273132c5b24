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
from warmroute_kernels.cpu.attention import paged, quantized_kv
from warmroute_kernels.cpu.graph import Program
from warmroute_kernels.cpu.linear import awq, int8, matmul
from warmroute_kernels.cpu.memory import Arena, aligned
from warmroute_kernels.cpu.simd.int8_tile import GROUP
from warmroute_kernels.cpu.simd.target import HAS_FLOAT16
from warmroute_kernels.cpu.simd.tile import PANEL
from warmroute_kernels.cpu.simd.vector import padded
from warmroute_kernels.interface import PAGE, AWQWeight, Batch, Heads, Layers, Pool
from warmroute_kernels.quantized_kv import Format
from warmroute_kernels.sync_transfers import PlainCopies

Floats: TypeAlias = NDArray[np.float32]
Step: TypeAlias = NDArray[np.int32]

_FIRST_CAPACITY = 128  # tokens that a recording has buffers for


@dataclass(frozen=True, slots=True)
class PackedWeight:
    panels: NDArray[Any]
    outputs: int
    bias: Floats
    factors: Floats | None = None  # of 4-bit weights


class CpuKernels(PlainCopies):
    """Activations are float32 NumPy arrays, which cost far less per call than tensors."""

    device = torch.device("cpu")

    def __init__(
        self, heads: Heads, kv_dtype: torch.dtype, threads: int, quantized: bool = False
    ) -> None:
        """`threads` may be lowered between steps. With `quantized`, weights are packed as int8."""
        self.heads, self._quantized = heads, quantized
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        # This starts Numba's threads, which would undo a later limit on torch's: they share OpenMP.
        numba.set_num_threads(self.threads)
        self._kv = np.dtype(np.uint16 if kv_dtype == torch.float16 and HAS_FLOAT16 else np.float32)
        page_values = PAGE * (heads.size + padded.py_func(heads.size))
        self.page_bytes = heads.kv * page_values * self._kv.itemsize
        self._format = Format.of(heads, kv_dtype)
        if self._format:
            self._kv = np.dtype(quantized_kv.STORED[self._format.bits])
            self.page_bytes = heads.kv * quantized_kv.page_bytes(heads.size, *self._format)
        self._arena = Arena()
        # Apart, because a thread that was put aside in a product may go on with it at any time.
        self._product_scratch, self._widened, self._attention_scratch = (
            aligned(4 * self.threads * own).view(np.float32).reshape(-1, own)
            for own in (
                matmul.BLOCK_ROWS * PANEL,
                awq.MAX_ROWS * PANEL,
                paged.scratch_values(heads),
            )
        )
        self._recording: Program | None = None

    def new_cache(self, pages: int, layers: int = 1) -> Any:
        memory = aligned(layers * pages * self.page_bytes).view(self._kv)
        return memory.reshape(layers, self.heads.kv, pages, -1)

    def as_pool(self, caches: Any) -> Pool:
        return torch.from_numpy(caches.view(np.int32)).flatten(0, 1)

    def pack(
        self, weight: torch.Tensor | AWQWeight, bias: torch.Tensor | None = None
    ) -> PackedWeight:
        outputs = len(weight.codes if isinstance(weight, AWQWeight) else weight)
        offsets = self.from_torch(torch.zeros(outputs) if bias is None else bias)
        if isinstance(weight, AWQWeight):
            codes, factors = awq.pack(weight, self._arena)
            return PackedWeight(codes, outputs, offsets, factors)
        panels = (int8 if self._quantized else matmul).pack(weight, self._arena)
        return PackedWeight(panels, outputs, offsets)

    def from_torch(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().contiguous().numpy()

    def to_torch(self, array: Floats) -> torch.Tensor:
        return torch.from_numpy(array)

    def plan(self, batch: Batch) -> Step:
        return metadata.of_batch(batch, self.heads)

    def capture(self, layers: Layers) -> Layers:
        program, buffers = Program(), [np.empty(0, np.float32)]

        def replay(x: Floats, plan: Step) -> Floats:
            nonlocal program, buffers
            if len(x) > len(buffers[0]):
                self._recording = larger = Program()
                try:
                    source = larger.buffer(max(_FIRST_CAPACITY, 2 * len(x)), x.shape[1])
                    program, buffers = larger, [source, layers(source, plan)]
                finally:
                    self._recording = None
            buffers[0][: len(x)] = x
            program.run(plan, self.threads)
            return buffers[1][: len(x)]

        return replay

    def linear(self, x: Floats, weight: PackedWeight) -> Floats:
        (rows, depth), panels = x.shape, weight.panels
        with self._program(rows) as program:
            out = program.buffer(rows, weight.outputs)
            ending = weight.bias, out, weight.outputs, self._product_scratch
            if (factors := weight.factors) is not None:
                group = depth // factors.shape[1]
                program.add(awq.matmul, x, depth, panels, factors, group, self._widened, *ending)
                return out
            if not self._quantized:
                program.add(matmul.matmul, x, depth, panels, panels.shape[2], *ending)
                return out
            groups = panels.shape[1]
            quantized = (
                program.buffer(rows, groups * GROUP, np.int8),
                program.buffer(rows, groups),
                program.buffer(rows, groups, np.int32),
            )
            program.add(int8.quantize, x, depth, *quantized)
            program.add(int8.matmul, *quantized, groups, panels, *ending)
            return out

    def add_norm(self, residual: Floats, delta: Floats | None, scale: Floats, eps: float) -> Floats:
        with self._program(len(residual)) as program:
            out = program.buffer(*residual.shape)
            adding = (residual, 0) if delta is None else (delta, 1)
            program.add(
                rowwise.add_norm, residual, *adding, scale, np.array([eps]), out, len(scale)
            )
            return out

    def norm_heads(self, qkv: Floats, scales: Floats, eps: float) -> None:
        with self._program(len(qkv)) as program:
            arguments = qkv, qkv.shape[1], scales, *scales.shape, np.array([eps])
            program.add(rowwise.norm_heads, *arguments)

    def rope_write(self, qkv: Floats, rotations: Floats, cache: NDArray[Any], plan: Step) -> None:
        with self._program(plan) as program:
            heads, rows, pages = self.heads, (qkv, qkv.shape[1]), (cache, np.array(cache.shape))
            if self._format:
                program.add(rowwise.rope, *rows, rotations, heads.size, heads.query + heads.kv)
                program.add(quantized_kv.write, *rows, heads.size, *pages)
            else:
                program.add(rowwise.rope_write, *rows, rotations, heads.size, *pages)

    def attend(self, qkv: Floats, cache: NDArray[Any], plan: Step, window: int) -> Floats:
        heads, scratch = self.heads, self._attention_scratch
        with self._program(plan) as program:
            out = program.buffer(len(qkv), heads.query * heads.size)
            arguments = qkv, cache, np.array(cache.shape), heads.group, heads.size, window
            program.add(paged.attend, *arguments, scratch, scratch.shape[1], out)
            return out

    def silu_mul(self, gate_up: Floats) -> Floats:
        with self._program(len(gate_up)) as program:
            out = program.buffer(len(gate_up), gate_up.shape[1] // 2)
            program.add(rowwise.silu_mul, gate_up, out, out.shape[1])
            return out

    def argmax(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(rows.numpy().argmax(-1))  # NumPy vectorizes it, and torch does not

    def edit_logits(self, logits: torch.Tensor, starts: NDArray[np.int32], edits: Floats) -> None:
        values, (tokens, bias, penalty, offset) = logits.numpy(), edits.T
        places = np.repeat(np.arange(len(values)), np.diff(starts)), tokens.astype(np.int64)
        with np.errstate(all="ignore"):  # the sampler finds logits that are not finite
            x = values[places] + bias
            values[places] = np.where(x > 0, x / penalty, x * penalty) + offset

    def draw(self, logits: torch.Tensor, draws: NDArray[np.float64]) -> torch.Tensor:
        out = np.empty(len(draws), np.int64)
        with self._program(len(draws)) as program:
            program.add(sampling.draw, logits.numpy(), logits.shape[1], draws, out)
        return torch.from_numpy(out)

    @contextmanager
    def _program(self, work: Step | int) -> Iterator[Program]:
        """The recording, or else a program that runs at once, on a step or a number of tokens."""
        yield (program := self._recording or Program())
        if not self._recording:
            program.run(metadata.of_rows(work) if isinstance(work, int) else work, self.threads)
