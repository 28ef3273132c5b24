"""How threads share out a list of operations, without going back to Python between them.

Each thread takes items from its own range, and then from the others'. An operation ends when its
items are done, and not when every thread has come by. So a thread that is slow, or that the system
has put aside, holds nobody up unless it is in the middle of an item.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from warmroute_kernels.cpu.target import routine, versioned
from warmroute_kernels.cpu.vector import INT, Pointer, at, emit_call

ARGUMENTS = 10  # the most that an operation has, beside its seat and the step
LINE = 16  # int64 values that keep two threads' counters off each other's cache lines
# A seat is one thread's line. The operation's counters lie `_COUNTERS` values past it: first the
# items that are done, and then the items taken from each thread's range.
THREAD, ITEM, _THREADS, _COUNTERS, _UNREPORTED, _EMPTIED = range(6)
_SPINS = 200  # before a waiting thread offers its core to others
_WORD = ir.IntType(64)


def board_size(operations: int, threads: int) -> int:
    return LINE * (threads + operations * (1 + threads))


@njit(parallel=True, nogil=True, cache=True)
@versioned
def run(program: NDArray[Any], step: NDArray[Any], board: NDArray[Any], threads: int) -> None:
    """A row of `program` is a function's address, and its arguments."""
    for index in range(0, LINE * (threads + len(program) * (1 + threads)), LINE):
        board[index] = 0
    for number in prange(threads):
        thread = np.intp(number)
        seat = at(board, thread * LINE)
        seat[THREAD], seat[_THREADS], seat[_UNREPORTED], seat[_EMPTIED] = thread, threads, 0, 0
        for index in range(len(program)):
            seat[_COUNTERS] = LINE * (threads - thread + index * (1 + threads))
            _call(at(program, index * program.shape[1]), seat, at(step, 0))


@routine
def take(seat: Pointer, items: int) -> bool:
    """Put an item into `seat[ITEM]`, or return False once all of them are done."""
    threads, done = seat[_THREADS], at(seat, seat[_COUNTERS])
    while seat[_EMPTIED] < threads:
        owner = (seat[THREAD] + seat[_EMPTIED]) % threads
        seat[ITEM] = items * owner // threads + _add(at(done, LINE * (1 + owner)), 1)
        if seat[ITEM] < items * (owner + 1) // threads:
            seat[_UNREPORTED] += 1
            return True
        finished, seat[_UNREPORTED] = seat[_UNREPORTED], 0
        if (_add(done, finished) + finished if finished else _read(done)) == items:
            break
        seat[_EMPTIED] += 1
    seat[_EMPTIED] = spins = 0
    while _read(done) < items:
        spins += 1
        if spins > _SPINS:
            _yield_core()
    return False


@intrinsic
def _add(_: Any, counter: Any, amount: Any) -> Any:
    """Return what the counter held before."""
    return types.int64(counter, types.int64), lambda _, builder, __, arguments: builder.atomic_rmw(
        "add", *arguments, "acq_rel"
    )


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _, builder, __, arguments: builder.load_atomic(
        *arguments, "acquire", 8
    )


@intrinsic
def _yield_core(_: Any) -> Any:
    return types.int32(), lambda _, builder, *__: emit_call(builder, "sched_yield", INT)


@intrinsic
def _call(_: Any, row: Any, seat: Any, step: Any) -> Any:
    """All arguments are 64-bit words, and C lets a function ignore those that it has no use for."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        words, *pointers = arguments
        address, *own = (builder.load(builder.gep(words, [INT(n)])) for n in range(1 + ARGUMENTS))
        values = [builder.ptrtoint(pointer, _WORD) for pointer in pointers] + own
        kind = ir.FunctionType(ir.VoidType(), [_WORD] * len(values))
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return types.void(row, seat, step), generate
