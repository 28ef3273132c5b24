"""The Numba kernels behind the common interface."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.cpu import attention, int8, matmul, rowwise
from warmroute_kernels.cpu.attention_tasks import Tasks, split_into_tasks
from warmroute_kernels.cpu.int8_tile import GROUP
from warmroute_kernels.cpu.memory import Arena, aligned
from warmroute_kernels.cpu.target import HAS_FLOAT16
from warmroute_kernels.cpu.tile import PANEL
from warmroute_kernels.interface import PAGE, Batch, Heads

Floats: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class PackedWeight:
    panels: NDArray[Any]
    outputs: int
    bias: Floats | None


@dataclass(frozen=True, slots=True)
class CpuPlan:
    batch: Batch
    tasks: Tasks


class CpuKernels:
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
        page_values = PAGE * (heads.size + attention.padded(heads.size))
        self.page_bytes = heads.kv * page_values * self._kv.itemsize
        self._arena = Arena()
        scratch = aligned(4 * self.threads * attention.scratch_values(heads))
        self._scratch = scratch.view(np.float32).reshape(self.threads, -1)

    def new_cache(self, pages: int) -> NDArray[Any]:
        return aligned(pages * self.page_bytes).view(self._kv).reshape(self.heads.kv, pages, -1)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> PackedWeight:
        panels = (int8 if self._quantized else matmul).pack(weight, self._arena)
        return PackedWeight(panels, len(weight), None if bias is None else self.from_torch(bias))

    def from_torch(self, tensor: torch.Tensor) -> Floats:
        return tensor.float().contiguous().numpy()

    def to_torch(self, array: Floats) -> torch.Tensor:
        return torch.from_numpy(array)

    def plan(self, batch: Batch) -> CpuPlan:
        numba.set_num_threads(self.threads)  # Numba keeps this per calling thread
        return CpuPlan(batch, split_into_tasks(batch, self.heads))

    def linear(self, x: Floats, weight: PackedWeight) -> Floats:
        out = np.empty((len(x), len(weight.panels) * PANEL), np.float32)
        if not self._quantized:
            matmul.matmul(x, weight.panels, out, self.threads)
        else:
            if padding := -x.shape[1] % GROUP:
                x = np.pad(x, ((0, 0), (0, padding)))
            int8.matmul(x, weight.panels, out, self.threads)
        if out.shape[1] != weight.outputs:
            out = np.ascontiguousarray(out[:, : weight.outputs])
        if weight.bias is not None:
            out += weight.bias
        return out

    def add_norm(self, residual: Floats, delta: Floats, scale: Floats, eps: float) -> Floats:
        out = np.empty_like(residual)
        rowwise.add_norm(residual, delta, scale, eps, out)
        return out

    def norm_heads(self, qkv: Floats, scales: Floats, eps: float) -> None:
        rowwise.norm_heads(qkv, scales, eps)

    def rope_write(
        self, qkv: Floats, rotations: Floats, cache: NDArray[Any], plan: CpuPlan
    ) -> None:
        rowwise.rope_write(qkv, rotations, cache, plan.batch.positions, plan.batch.slots)

    def attend(self, qkv: Floats, cache: NDArray[Any], plan: CpuPlan, window: int) -> Floats:
        batch, size = plan.batch, self.heads.size
        out = np.empty((len(qkv), self.heads.query * size), np.float32)
        scratch = self._scratch[: self.threads]
        attention.attend(qkv, cache, batch.tables, *plan.tasks, size, window, scratch, out)
        return out

    def silu_mul(self, gate_up: Floats) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        rowwise.silu_mul(gate_up, out)
        return out

    # NumPy does these two with vector instructions, and torch does not.

    def argmax(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(rows.numpy().argmax(-1))

    def sort(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.sort(rows.numpy(), -1)).flip(-1)
