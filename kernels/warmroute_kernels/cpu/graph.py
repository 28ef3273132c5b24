"""The CPU counterpart of a CUDA graph: operations captured once and replayed on any batch.

A call from Python into a parallel kernel costs about 10 microseconds, and a step of a small model
would make 300 of them in under 10 milliseconds. A replay makes one.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numba
import numpy as np
from numba import types
from numpy.typing import DTypeLike, NDArray

from warmroute_kernels.cpu import work_stealing
from warmroute_kernels.cpu.memory import aligned_zeros
from warmroute_kernels.cpu.simd.bfloat16 import PairType

Argument: TypeAlias = NDArray[Any] | int


def strided(rows: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """The arguments for what may be a slice of an array's columns: its first row and its stride."""
    return rows[0], rows.strides[0] // rows.itemsize


class CpuGraph:
    def __init__(self) -> None:
        self._ops: list[list[int]] = []
        self._op_table = self._shared_state = np.empty(0, np.int64)
        self._keep_alive: list[object] = []  # the arrays that `_ops` points to
        self._free_buffers: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def buffer(self, rows: int, width: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Allocate an activation. Once the caller drops it, a later operation may reuse it."""
        size = rows * width * np.dtype(dtype).itemsize
        free = self._free_buffers[size]
        memory = free.pop() if free else aligned_zeros(size)
        array = memory.view(dtype).reshape(rows, width)
        weakref.finalize(array, free.append, memory).atexit = False
        return array

    def add(self, operation: Callable[..., None], *arguments: Argument) -> None:
        """Append a call of `operation(ctx, metadata, *arguments)`. Arrays pass as pointers."""
        arrays = [a for a in arguments if isinstance(a, np.ndarray)]
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError("a kernel was given an array with gaps")
        self._keep_alive += [array if array.base is None else array.base for array in arrays]
        dtypes = tuple(a.dtype if isinstance(a, np.ndarray) else None for a in arguments)
        words = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
        padding = [0] * (work_stealing.MAX_ARGUMENTS - len(words))
        function = _compiled(operation, *dtypes)
        self._ops.append([function.address, *words, *padding])

    def run(self, metadata: NDArray[np.int32], threads: int) -> None:
        if len(self._op_table) != len(self._ops):
            self._op_table = np.array(self._ops, np.int64)
        size = work_stealing.shared_state_size(len(self._ops), threads)
        if len(self._shared_state) < size:
            self._shared_state = aligned_zeros(8 * size).view(np.int64)
        numba.set_num_threads(threads)  # Numba keeps this for each calling thread
        work_stealing.run(self._op_table, metadata, self._shared_state, threads)


@cache
def _compiled(operation: Callable[..., None], *dtypes: np.dtype[Any] | None) -> Any:
    """Compile to a C function. Each of `dtypes` is an array's, or None for an int."""
    argument_types = (
        types.int64
        if k is None
        else types.CPointer(PairType(k) if k.names else numba.from_dtype(k))
        for k in dtypes
    )
    ctx, metadata = types.CPointer(types.int64), types.CPointer(types.int32)
    signature = types.void(ctx, metadata, *argument_types)
    return numba.cfunc(signature, cache=True, error_model="numpy")(operation)
