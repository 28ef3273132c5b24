"""A microkernel's tile on AMX: up to 32 rows by 32 columns, summed in four tile registers.

One tdpbf16ps sums up to 16 pairs before it adds them to an output, so the bits depend on how the
depth is cut. That follows from the depth alone, and never from the rows.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmroute_kernels.cpu.simd.bfloat16 import dot_of, emit_flushed_fma, emit_halves
from warmroute_kernels.cpu.simd.target import LANES
from warmroute_kernels.cpu.simd.vector import (
    FLOAT,
    INT,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)

SIDE = 16  # a tile register's rows, and the 32-bit words in each
ROWS = 2 * SIDE

# The tile registers: the sums by [top or bottom][left or right], then `a`'s halves and `b`'s.
_C, _A, _B = ((0, 1), (2, 3)), (4, 5), (6, 7)
_BYTE, _INDEX = ir.IntType(8), cgutils.intp_t
_CONFIG = ir.VectorType(_BYTE, 64)
_PALETTE, _ROW_BYTES, _NUM_ROWS = 0, 16, 48  # offsets in a configuration
_FLOATS = ir.VectorType(FLOAT, LANES)


def multiplies(b_type: Any) -> bool:
    """Whether a Numba pointer's elements are pairs for AMX."""
    dot = dot_of(b_type)
    return dot is not None and dot.instruction == "tdpbf16ps"


def emit_tile(builder: Any, b_type: Any, rows: Any, k: Any, *operands: Any) -> None:
    """The operands are those of `tile.multiply`, but `prefetch` emits one step's prefetches."""
    # One instruction takes gcd(k, SIDE) pairs, which is the lowest bit that either has set.
    either = builder.or_(k, _INDEX(SIDE))
    depth = builder.and_(either, builder.neg(either))
    emit = _emit_emulation if b_type.dtype.dot.emulated else _emit_instructions
    emit(builder, rows, k, depth, *operands)


def _emit_instructions(builder: Any, rows: Any, k: Any, depth: Any, *operands: Any) -> None:
    accumulate, (a, a_stride), (b, b_stride, gap), (c, c_stride), prefetch = operands
    _emit_configure(builder, rows, depth)

    def call(name: str, *tiles: int, at: Any = ()) -> None:
        memory = at and (builder.bitcast(at[0], cgutils.voidptr_t), builder.mul(at[1], _INDEX(4)))
        emit_call(builder, f"llvm.x86.{name}", ir.VoidType(), *map(_BYTE, tiles), *memory)

    def emit_halves_of_rows(halves: range) -> None:
        sums = {
            _C[half][side]: (_at(builder, c, half * SIDE, c_stride, side * SIDE), c_stride)
            for half in halves
            for side in range(2)
        }
        with builder.if_else(accumulate) as (from_c, from_zero):
            with from_c:
                for tile, place in sums.items():
                    call("tileloadd64", tile, at=place)
            with from_zero:
                for tile in sums:
                    call("tilezero", tile)
        with cgutils.for_range_slice(builder, _INDEX(0), k, depth) as (first, _):
            for tile, offset in zip(_B, (0, gap), strict=True):
                call("tileloadd64", tile, at=(_at(builder, b, first, b_stride, offset), b_stride))
            for half in halves:
                left = _at(builder, a, half * SIDE, a_stride, first)
                call("tileloadd64", _A[half], at=(left, a_stride))
                for side in range(2):
                    call("tdpbf16ps", _C[half][side], _A[half], _B[side])
            with cgutils.for_range(builder, builder.add(first, depth), first) as loop:
                prefetch(loop.index)
        for tile, place in sums.items():
            call("tilestored64", tile, at=place)

    with builder.if_else(builder.icmp_signed(">", rows, _INDEX(SIDE))) as (tall, short):
        with tall:
            emit_halves_of_rows(range(2))
        with short:
            emit_halves_of_rows(range(1))


def _emit_configure(builder: Any, rows: Any, depth: Any) -> None:
    """Give the registers their shapes, unless they have them: loading is far slower than reading.

    The processor is asked each time, since torch may have used the registers on this thread.
    """
    wanted, config = emit_configuration(builder, rows, depth), cgutils.alloca_once(builder, _CONFIG)
    emit_call(builder, "llvm.x86.sttilecfg", ir.VoidType(), config)
    differs = builder.bitcast(builder.icmp_unsigned("!=", builder.load(config), wanted), _INDEX)
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, differs)):
        builder.store(wanted, config)
        emit_call(builder, "llvm.x86.ldtilecfg", ir.VoidType(), config)


def emit_configuration(builder: Any, rows: Any, depth: Any) -> Any:
    """The 64 bytes that ldtilecfg takes."""
    is_tall = builder.icmp_signed(">", rows, _INDEX(SIDE))
    top = builder.select(is_tall, _INDEX(SIDE), rows)
    bottom = builder.select(is_tall, builder.sub(rows, top), top)  # no register may be empty
    shapes = dict.fromkeys(_B, (depth, _INDEX(SIDE)))
    for height, sums, left in zip((top, bottom), _C, _A, strict=True):
        shapes |= dict.fromkeys(sums, (height, _INDEX(SIDE))) | {left: (height, depth)}
    wanted = builder.insert_element(_CONFIG(None), _BYTE(1), INT(_PALETTE))
    for tile, (height, words) in shapes.items():
        fields = (_NUM_ROWS + tile, height), (_ROW_BYTES + 2 * tile, builder.mul(words, _INDEX(4)))
        for offset, value in fields:
            wanted = builder.insert_element(wanted, builder.trunc(value, _BYTE), INT(offset))
    return wanted


def _emit_emulation(builder: Any, rows: Any, k: Any, depth: Any, *operands: Any) -> None:
    """As Intel documents it: the pairs' first and second values are summed apart, then added."""
    accumulate, (a, a_stride), (b, b_stride, gap), (c, c_stride), _ = operands
    zero, one = _FLOATS(0.0), _FLOATS(1.0)
    with cgutils.for_range(builder, rows) as row:
        targets = [_at(builder, c, row.index, c_stride, column) for column in (0, LANES)]
        with builder.if_then(builder.not_(accumulate)):
            for target in targets:
                emit_store(builder, target, zero)
        with cgutils.for_range_slice(builder, _INDEX(0), k, depth) as (first, _):
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in targets]
            with cgutils.for_range(builder, builder.add(first, depth), first) as step:
                pair = builder.load(_at(builder, a, row.index, a_stride, step.index))
                left = emit_halves(builder, emit_splat(builder, pair, LANES))
                for offset, parts in zip((0, gap), sums, strict=True):
                    source = _at(builder, b, step.index, b_stride, offset)
                    words = emit_load(builder, source, types.float32, LANES)
                    for x, y, part in zip(left, emit_halves(builder, words), parts, strict=True):
                        builder.store(emit_flushed_fma(builder, x, y, builder.load(part)), part)
            for target, (even, odd) in zip(targets, sums, strict=True):
                both = emit_flushed_fma(builder, builder.load(even), one, builder.load(odd))
                before = emit_load(builder, target, types.float32, LANES)
                emit_store(builder, target, emit_flushed_fma(builder, both, one, before))


def _at(builder: Any, pointer: Any, row: Any, stride: Any, column: Any) -> Any:
    row, column = (_INDEX(n) if isinstance(n, int) else n for n in (row, column))
    return builder.gep(pointer, [builder.add(builder.mul(row, stride), column)])
