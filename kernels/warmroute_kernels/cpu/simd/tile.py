"""The GEMM microkernel behind matmul and attention: one output tile, accumulated in registers.

Every output is one chain of FMAs in order of k, so it has the same bits whichever tile computes it
and whatever else is in that tile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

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
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        count, steps, left, right, out, accumulate_flag, prefetch_args = arguments
        operands = [cgutils.unpack_tuple(builder, x) for x in (left, right, out, prefetch_args)]
        emit_row_dispatch(
            builder,
            count,
            ROWS,
            lambda tile_rows: _emit_tile(
                builder, tile_rows, steps, b[0].dtype, accumulate_flag, *operands
            ),
        )

    return types.void(types.intp, types.intp, a, b, c, types.boolean, prefetch), generate


def emit_row_dispatch(builder: Any, count: Any, max_rows: int, emit: Callable[[int], None]) -> None:
    """Emit a tile specialized for each row count up to `max_rows`, and a switch on `count`."""
    done = builder.append_basic_block("done")
    switch = builder.switch(count, done)
    for tile_rows in range(1, max_rows + 1):
        case = builder.append_basic_block(f"rows{tile_rows}")
        switch.add_case(count.type(tile_rows), case)
        builder.position_at_end(case)
        emit(tile_rows)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(
    builder: Any, rows: int, k: Any, element: Any, accumulate: Any, *operands: Any
) -> None:
    (a, a_stride), (b, b_stride, gap), (c, c_stride), (prefetch_pointers, prefetch_stride) = (
        operands
    )
    index = k.type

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
        for pointer in cgutils.unpack_tuple(builder, prefetch_pointers):
            line = advance(builder.bitcast(pointer, cgutils.voidptr_t), loop.index, prefetch_stride)
            emit_prefetch(builder, line)
        columns = emit_panel_row(builder, advance(b, loop.index, b_stride), gap, element)
        remaining = iter(accumulators)
        for a_row in a_rows:
            value = emit_splat(builder, builder.load(builder.gep(a_row, [loop.index])), LANES)
            for column, acc in zip(columns, remaining, strict=False):
                terms = value, column, builder.load(acc)
                builder.store(emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *terms), acc)

    for target, acc in zip(targets, accumulators, strict=True):
        emit_store(builder, target, builder.load(acc))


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
