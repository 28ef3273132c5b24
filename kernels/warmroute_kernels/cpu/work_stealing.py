"""How threads share out a list of operations, without going back to Python between them.

Each thread takes items from its own range, and then from the others'. An operation ends when its
items are done, and not when every thread has come by. If the system puts a thread aside in an
item of a matrix product, another does that item again. So on a busy machine the work goes on.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from warmroute_kernels.cpu.simd.target import inline, routine, versioned
from warmroute_kernels.cpu.simd.vector import INT, Pointer, at, emit_call

ARGUMENTS = 10  # the most that an operation has, beside its seat and the step
LINE = 16  # int64 values that keep two threads' counters off each other's cache lines
# A seat is one thread's line. The operation's lines, one a thread, lie `_LINES` values past it.
THREAD, ITEM, _THREADS, _LINES, _HOLDING, _EMPTIED = range(6)
# In such a line: items taken from the thread's range, items that it has done, and 1 + the item that
# others may take over from it.
_TAKEN, _DONE, _OFFERED = range(3)
_NOTHING, _OWN, _TAKEN_OVER = range(3)  # what a thread holds
_SPINS = 200  # before a waiting thread offers its core to others
_WORD = ir.IntType(64)


def board_size(operations: int, threads: int) -> int:
    return LINE * threads * (1 + operations)


@njit(parallel=True, nogil=True, cache=True)
@versioned
def run(program: NDArray[Any], step: NDArray[Any], board: NDArray[Any], threads: int) -> None:
    """A row of `program` is a function's address, and its arguments."""
    for line in range(0, LINE * threads * (1 + len(program)), LINE):
        board[line + _TAKEN] = board[line + _DONE] = board[line + _OFFERED] = 0
    for number in prange(threads):
        thread = np.intp(number)
        seat = at(board, thread * LINE)
        seat[THREAD], seat[_THREADS], seat[_HOLDING], seat[_EMPTIED] = thread, threads, _NOTHING, 0
        for index in range(len(program)):
            seat[_LINES] = LINE * (threads * (1 + index) - thread)
            _call(at(program, index * program.shape[1]), seat, at(step, 0))


@routine
def take(seat: Pointer, items: int, patience: int = 0) -> bool:
    """Put an item into `seat[ITEM]`, or return False once all of them are done.

    With `patience`, an item that is waited for that many turns is taken over. The operation must
    then work in this thread's scratch, and write its result only if it may `keep` the item.
    """
    threads, own = seat[_THREADS], _line(seat, seat[THREAD])
    if seat[_HOLDING]:
        _add(at(own, _DONE), 1)
    seat[_HOLDING] = _OWN
    while seat[_EMPTIED] < threads:
        owner = (seat[THREAD] + seat[_EMPTIED]) % threads
        seat[ITEM] = items * owner // threads + _add(at(_line(seat, owner), _TAKEN), 1)
        if seat[ITEM] < items * (owner + 1) // threads:
            if patience:
                _add(at(own, _OFFERED), 1 + seat[ITEM])
            return True
        seat[_EMPTIED] += 1
    turns = 0
    while _done(seat) < items:
        turns += 1
        if turns > _SPINS:
            _yield_core()
        for other in range(threads if patience and turns > _SPINS + patience else 0):
            if _read(at(_line(seat, other), _OFFERED)):
                seat[ITEM] = _clear(at(_line(seat, other), _OFFERED)) - 1
                if seat[ITEM] >= 0:
                    seat[_HOLDING] = _TAKEN_OVER
                    return True
    seat[_HOLDING], seat[_EMPTIED] = _NOTHING, 0
    return False


@routine
def keep(seat: Pointer) -> bool:
    """Whether the item is still this thread's. If so, nobody can take it over from now on."""
    if seat[_HOLDING] == _OWN and not _clear(at(_line(seat, seat[THREAD]), _OFFERED)):
        seat[_HOLDING] = _NOTHING
    return bool(seat[_HOLDING])


@inline
def _line(seat: Pointer, thread: int) -> Pointer:
    return at(seat, seat[_LINES] + LINE * thread)


@inline
def _done(seat: Pointer) -> int:
    total = 0
    for thread in range(seat[_THREADS]):
        total += _read(at(_line(seat, thread), _DONE))
    return total


@intrinsic
def _clear(_: Any, counter: Any) -> Any:
    """Return what the counter held before."""
    return types.int64(counter), lambda _, builder, __, arguments: builder.atomic_rmw(
        "xchg", *arguments, _WORD(0), "acq_rel"
    )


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
