"""The GEMM microkernel behind matmul and attention: one output tile, accumulated in registers.

Every output is one chain of FMAs, or of bfloat16 dot products, in order of k. So it has the same
bits whichever tile computes it and whatever else is in that tile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmroute_kernels.cpu.simd import amx
from warmroute_kernels.cpu.simd.bfloat16 import dot_of, emit_dot
from warmroute_kernels.cpu.simd.target import ACCUMULATORS, LANES
from warmroute_kernels.cpu.simd.vector import (
    FLOAT,
    INT,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)

PANEL = 2 * LANES  # columns in a tile (NR in BLIS): two vectors
ROWS = ACCUMULATORS // 2  # maximum rows in a tile (MR in BLIS)

_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)


@intrinsic
def multiply(
    _: Any, rows: Any, k: Any, a: Any, b: Any, c: Any, accumulate: Any, prefetch: Any
) -> Any:
    """Compute c = a @ b, or c += a @ b with `accumulate`.

    a: (pointer, row stride), float32 [rows, k].
    b: (pointer, row stride, gap), [k, PANEL]. A row's second vector lies `gap` past its first.
       uint32 values hold both vectors at once, as bfloat16.
    c: (pointer, row stride), float32 [rows, PANEL].
    prefetch: (pointers, stride). Iteration i prefetches `i * stride` bytes past each pointer.

    If `b` holds pairs for a bfloat16 dot product, then so does `a`, and k counts pairs.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        count, steps, left, right, out, accumulate_flag, prefetch_args = arguments
        *matrices, ahead = (
            cgutils.unpack_tuple(builder, x) for x in (left, right, out, prefetch_args)
        )
        operands = steps, accumulate_flag, *matrices, partial(_emit_prefetches, builder, *ahead)
        if amx.multiplies(b[0]):
            amx.emit_tile(builder, b[0], count, *operands)
        else:
            emit_row_dispatch(
                builder, count, ROWS, lambda n: _emit_tile(builder, b[0], n, *operands)
            )

    return types.void(types.intp, types.intp, a, b, c, types.boolean, prefetch), generate


@intrinsic
def max_rows(_: Any, b: Any) -> Any:
    """The most rows that `multiply` takes with this kind of `b`."""
    return types.intp(b), lambda *_: cgutils.intp_t(amx.ROWS if amx.multiplies(b) else ROWS)


@intrinsic
def is_chained(_: Any, b: Any) -> Any:
    """True if `multiply` gives the same bits however k is split among calls. AMX does not."""
    return types.boolean(b), lambda *_: ir.IntType(1)(not amx.multiplies(b))


@intrinsic
def copy_panel_row(_: Any, target: Any, source: Any) -> Any:
    """Copy PANEL elements, as they are."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        row = ir.VectorType(ir.IntType(source.dtype.bitwidth), PANEL).as_pointer()
        to, origin = (builder.bitcast(pointer, row) for pointer in arguments)
        builder.store(builder.load(origin, align=2), to, align=2)

    return types.void(source, source), generate


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start to fetch a cache line. The address need not be valid."""
    return types.void(pointer), lambda _, builder, __, arguments: emit_prefetch(builder, *arguments)


def emit_row_dispatch(builder: Any, count: Any, max_rows: int, emit: Callable[[int], None]) -> None:
    """Emit a tile specialized for each row count up to `max_rows`, and a switch on `count`."""
    emit_switch(builder, count, range(1, max_rows + 1), emit)


def emit_switch(builder: Any, value: Any, cases: range, emit: Callable[[int], None]) -> None:
    done = builder.append_basic_block("done")
    switch = builder.switch(value, done)
    for case in cases:
        block = builder.append_basic_block(f"case{case}")
        switch.add_case(value.type(case), block)
        builder.position_at_end(block)
        emit(case)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(builder: Any, b_type: Any, rows: int, *operands: Any) -> None:
    k, accumulate, (a, a_stride), (b, b_stride, gap), (c, c_stride), prefetch = operands
    index, multiply_add = k.type, partial(emit_call, builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS)
    if dot := dot_of(b_type):
        multiply_add = partial(emit_dot, builder, dot)

    def advance(pointer: Any, count: Any, size: Any) -> Any:
        return builder.gep(pointer, [builder.mul(count, size)])

    a_rows = [emit_in_register(builder, advance(a, index(row), a_stride)) for row in range(rows)]
    targets = [
        builder.gep(advance(c, index(row), c_stride), [index(column)])
        for row in range(rows)
        for column in (0, LANES)
    ]
    accumulators = [cgutils.alloca_once_value(builder, _FLOATS(0.0)) for _ in targets]
    with builder.if_then(accumulate):
        for target, acc in zip(targets, accumulators, strict=True):
            builder.store(emit_load(builder, target, types.float32, LANES), acc)

    with emit_rolled_loop(builder, k) as loop:
        prefetch(loop.index)
        columns = emit_panel_row(builder, advance(b, loop.index, b_stride), gap, b_type.dtype)
        remaining = iter(accumulators)
        for a_row in a_rows:
            value = emit_splat(builder, builder.load(builder.gep(a_row, [loop.index])), LANES)
            for column, acc in zip(columns, remaining, strict=False):
                builder.store(multiply_add(value, column, builder.load(acc)), acc)

    for target, acc in zip(targets, accumulators, strict=True):
        emit_store(builder, target, builder.load(acc))


def _emit_prefetches(builder: Any, pointers: Any, stride: Any, step: Any) -> None:
    for pointer in cgutils.unpack_tuple(builder, pointers):
        start = builder.bitcast(pointer, cgutils.voidptr_t)
        emit_prefetch(builder, builder.gep(start, [builder.mul(step, stride)]))


@contextmanager
def emit_rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """A counted loop that LLVM does not unroll.

    On AVX2 the tallest tile needs all 16 vector registers. Unrolled, as LLVM would have it for Zen,
    it spills its sums and runs at half the speed.
    """
    with cgutils.for_range(builder, count) as loop:
        yield loop
        latch = builder.block
    module = builder.module
    no_unroll = module.add_metadata(["llvm.loop.unroll.disable"])
    loop_id = ir.MDValue(module, [no_unroll], name=str(len(module.metadata)))
    loop_id.operands = loop_id, no_unroll  # LLVM requires a loop's metadata to begin with itself
    latch.terminator.set_metadata("llvm.loop", loop_id)


def emit_in_register(builder: Any, pointer: Any) -> Any:
    """Pin a pointer in a register with empty asm, or LLVM would recompute it in every iteration."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT(0), INT(2), INT(1))


def emit_panel_row(builder: Any, pointer: Any, gap: Any, element: Any) -> list[Any]:
    """Load one row of a panel as two float32 vectors."""
    if element != types.uint32:
        return [
            emit_load(builder, p, element, LANES) for p in (pointer, builder.gep(pointer, [gap]))
        ]
    # A bfloat16 is the top half of a float32, so a shift and a mask widen a word to two values.
    words = builder.load(builder.bitcast(pointer, _WORDS.as_pointer()), align=4)
    halves = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(0xFFFF0000))
    return [builder.bitcast(half, _FLOATS) for half in halves]
