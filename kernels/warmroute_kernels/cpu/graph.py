"""Operations, recorded once and run on any batch, much as a CUDA graph is.

A call from Python into a parallel kernel costs about 10 microseconds, and a step of a small model
would make 300 of them in under 10 milliseconds.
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
from warmroute_kernels.cpu.memory import aligned

Argument: TypeAlias = NDArray[Any] | int


class Program:
    def __init__(self) -> None:
        self._rows: list[list[int]] = []
        self._table = self._board = np.empty(0, np.int64)
        self._kept: list[object] = []  # the memory that the rows point to
        self._spare: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def buffer(self, rows: int, width: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Once the recording code has dropped the array, a later operation may use its memory."""
        spare = self._spare[size := rows * width * np.dtype(dtype).itemsize]
        memory = spare.pop() if spare else aligned(size)
        array = memory.view(dtype).reshape(rows, width)
        weakref.finalize(array, spare.append, memory).atexit = False
        return array

    def add(self, operation: Callable[..., None], *arguments: Argument) -> None:
        """`operation` takes a seat, the step, and the arguments, with pointers for the arrays."""
        arrays = [a for a in arguments if isinstance(a, np.ndarray)]
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError("a kernel was given an array with gaps")
        self._kept += [array if array.base is None else array.base for array in arrays]
        kinds = tuple(a.dtype if isinstance(a, np.ndarray) else None for a in arguments)
        words = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
        padding = [0] * (work_stealing.ARGUMENTS - len(words))
        self._rows.append(
            [_compiled(operation, *(k and k.char for k in kinds)).address, *words, *padding]
        )

    def run(self, step: NDArray[np.int32], threads: int) -> None:
        if len(self._table) != len(self._rows):
            self._table = np.array(self._rows, np.int64)
        if len(self._board) < (size := work_stealing.board_size(len(self._rows), threads)):
            self._board = aligned(8 * size).view(np.int64)
        numba.set_num_threads(threads)  # Numba keeps this for each calling thread
        work_stealing.run(self._table, step, self._board, threads)


@cache
def _compiled(operation: Callable[..., None], *kinds: str | None) -> Any:
    own = (types.CPointer(numba.from_dtype(np.dtype(k))) if k else types.int64 for k in kinds)
    signature = types.void(types.CPointer(types.int64), types.CPointer(types.int32), *own)
    return numba.cfunc(signature, cache=True, error_model="numpy")(operation)
