"""The inner loop of matmul and attention: a small matrix product held in registers.

Every output is one chain of multiply-adds in order of depth, so it has the same bits whichever
tile computes it and whatever else is in that tile.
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

PANEL = 2 * LANES  # columns in a tile: two vectors
ROWS = ACCUMULATORS // 2  # the most rows in a tile

_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)


@intrinsic
def multiply(_: Any, rows: Any, depth: Any, a: Any, b: Any, c: Any, add: Any, ahead: Any) -> Any:
    """Set c to a @ b, or add a @ b to it.

    a: (pointer, row stride), float32 [rows, depth].
    b: (pointer, row stride, gap), [depth, PANEL]. A row's second vector lies `gap` past its first.
       uint32 values hold both vectors at once, as bfloat16.
    c: (pointer, row stride), float32 [rows, PANEL].
    ahead: (pointers, stride). Step k prefetches `k * stride` bytes past each pointer.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        count, steps, left, right, out, adding, upcoming = arguments
        operands = [cgutils.unpack_tuple(builder, x) for x in (left, right, out, upcoming)]
        emit_heights(
            builder,
            count,
            ROWS,
            lambda height: _emit_tile(builder, height, steps, b[0].dtype, adding, *operands),
        )

    return types.void(types.intp, types.intp, a, b, c, types.boolean, ahead), generate


def emit_heights(builder: Any, count: Any, most: int, emit: Callable[[int], None]) -> None:
    """Emit a tile of each height up to `most`, and run the one with `count` rows."""
    done = builder.append_basic_block("done")
    switch = builder.switch(count, done)
    for height in range(1, most + 1):
        case = builder.append_basic_block(f"rows{height}")
        switch.add_case(count.type(height), case)
        builder.position_at_end(case)
        emit(height)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(builder: Any, rows: int, depth: Any, element: Any, add: Any, *operands: Any) -> None:
    (a, a_stride), (b, b_stride, gap), (c, c_stride), (upcoming, stride) = operands
    index = depth.type

    def step(pointer: Any, count: Any, size: Any) -> Any:
        return builder.gep(pointer, [builder.mul(count, size)])

    a_rows = [emit_in_register(builder, step(a, index(row), a_stride)) for row in range(rows)]
    targets = [
        builder.gep(step(c, index(row), c_stride), [index(column)])
        for row in range(rows)
        for column in (0, LANES)
    ]
    sums = [cgutils.alloca_once_value(builder, _FLOATS(0.0)) for _ in targets]
    with builder.if_then(add):
        for target, total in zip(targets, sums, strict=True):
            builder.store(emit_load(builder, target, types.float32, LANES), total)

    with emit_rolled_loop(builder, depth) as loop:
        for pointer in cgutils.unpack_tuple(builder, upcoming):
            line = step(builder.bitcast(pointer, cgutils.voidptr_t), loop.index, stride)
            emit_prefetch(builder, line)
        columns = emit_pair(builder, step(b, loop.index, b_stride), gap, element)
        totals = iter(sums)
        for a_row in a_rows:
            value = emit_splat(builder, builder.load(builder.gep(a_row, [loop.index])), LANES)
            for column, total in zip(columns, totals, strict=False):
                terms = value, column, builder.load(total)
                builder.store(
                    emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *terms), total
                )

    for target, total in zip(targets, sums, strict=True):
        emit_store(builder, target, builder.load(total))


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
    rule = module.add_metadata(["llvm.loop.unroll.disable"])
    loop_id = ir.MDValue(module, [rule], name=str(len(module.metadata)))
    loop_id.operands = loop_id, rule  # LLVM requires a loop's metadata to begin with itself
    latch.terminator.set_metadata("llvm.loop", loop_id)


def emit_in_register(builder: Any, pointer: Any) -> Any:
    """Hide how a pointer was computed, or LLVM would compute it again in each turn of a loop."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT(0), INT(2), INT(1))


def emit_pair(builder: Any, pointer: Any, gap: Any, element: Any) -> list[Any]:
    if element != types.uint32:
        return [
            emit_load(builder, p, element, LANES) for p in (pointer, builder.gep(pointer, [gap]))
        ]
    # A bfloat16 is the top half of a float32, so a shift and a mask widen a word to two values.
    words = builder.load(builder.bitcast(pointer, _WORDS.as_pointer()), align=4)
    halves = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(0xFFFF0000))
    return [builder.bitcast(half, _FLOATS) for half in halves]
