"""The inner loop of the integer product, on whichever instructions the processor has for it."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmroute_kernels.cpu.simd.target import BYTE_DOT, LANES
from warmroute_kernels.cpu.simd.tile import (
    PANEL,
    emit_heights,
    emit_in_register,
    emit_pair,
    emit_prefetch,
    emit_rolled_loop,
)
from warmroute_kernels.cpu.simd.vector import (
    FLOAT,
    INT,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)

GROUP = 64
# A panel's group: for each four values of depth a word per column, then its scales as bfloat16.
GROUP_WORDS = GROUP // 4 * PANEL + LANES
# Without VNNI, AVX-512 multiplies bytes with AVX2's instructions, which reach only 16 registers.
_ROOMY = LANES == 16 and BYTE_DOT == "vnni"
ROWS = 6 if _ROOMY else 4
WEIGHT_OFFSET = 128 if BYTE_DOT == "vnni" else 0  # VNNI takes one side unsigned
_AHEAD_WORDS = 1024

_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
_FMA = f"llvm.fmuladd.v{LANES}f32"
_BYTE, _SHORT = ir.IntType(8), ir.IntType(16)


@intrinsic
def multiply(_: Any, rows: Any, groups: Any, a: Any, b: Any, c: Any) -> Any:
    """Set c to a @ b.

    a: pointers to int8 [rows, depth], and to each group's scale and starting sum, [rows, groups].
    b: a pointer to a panel.
    c: (pointer, row stride), float32 [rows, PANEL].
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        count, steps, left, right, out = arguments
        left, out = cgutils.unpack_tuple(builder, left), cgutils.unpack_tuple(builder, out)
        emit_heights(
            builder,
            count,
            ROWS,
            lambda height: _emit_tile(builder, height, steps, left, right, out),
        )

    return types.void(types.intp, types.intp, a, b, c), generate


def _emit_tile(builder: Any, rows: int, groups: Any, a: Any, b: Any, c: Any) -> None:
    (levels, scales, starts), index = a, groups.type
    words = builder.bitcast(levels, INT.as_pointer())

    def step(pointer: Any, count: Any, size: int = 1) -> Any:
        return builder.gep(pointer, [builder.mul(count, index(size))])

    def splat_at(pointer: Any) -> Any:
        return emit_splat(builder, builder.load(pointer), LANES)

    targets = [step(step(c[0], c[1], n // 2), index(n % 2 * LANES)) for n in range(2 * rows)]
    # Totals change once for each group, so they stay in c unless there are registers to spare.
    totals = [cgutils.alloca_once(builder, _FLOATS) for _ in targets] if _ROOMY else targets
    for total in totals:
        emit_store(builder, total, _FLOATS(0.0))
    sums = [cgutils.alloca_once(builder, _WORDS) for _ in totals]
    with cgutils.for_range(builder, groups) as group:
        places = [builder.add(builder.mul(index(r), groups), group.index) for r in range(rows)]
        weights = step(b, group.index, GROUP_WORDS)
        for n, total in enumerate(sums):
            builder.store(splat_at(step(starts, places[n // 2])), total)
        a_rows = [emit_in_register(builder, step(words, place, GROUP // 4)) for place in places]
        with emit_rolled_loop(builder, index(GROUP // 4)) as four:
            columns = []
            for half in 0, LANES:
                pointer = step(step(weights, four.index, PANEL), index(half))
                if half % 16 == 0:  # once for each cache line
                    emit_prefetch(builder, step(pointer, index(_AHEAD_WORDS)))
                columns.append(builder.load(builder.bitcast(pointer, _WORDS.as_pointer()), align=4))
            for n, total in enumerate(sums):
                values = splat_at(step(a_rows[n // 2], four.index))
                builder.store(
                    _emit_dot(builder, builder.load(total), columns[n % 2], values), total
                )
        emit_prefetch(builder, step(weights, index(GROUP_WORDS - LANES + _AHEAD_WORDS)))
        columns = emit_pair(builder, step(weights, index(GROUP_WORDS - LANES)), None, types.uint32)
        for n, total in enumerate(totals):
            scale = builder.fmul(columns[n % 2], splat_at(step(scales, places[n // 2])))
            before = emit_load(builder, total, types.float32, LANES)
            terms = builder.sitofp(builder.load(sums[n]), _FLOATS), scale, before
            emit_store(builder, total, emit_call(builder, _FMA, _FLOATS, *terms))

    for target, total in zip(targets, totals, strict=True):
        emit_store(builder, target, emit_load(builder, total, types.float32, LANES))


def _emit_dot(builder: Any, total: Any, weights: Any, values: Any) -> Any:
    """Add to each word of `total` the products of the four bytes in that word of the others."""
    lanes, emit = _DOTS[BYTE_DOT]
    pieces = []
    for start in range(0, LANES, lanes):
        own, *others = (
            _pick(builder, range(start, start + lanes), x) for x in (total, weights, values)
        )
        as_bytes = (builder.bitcast(x, ir.VectorType(_BYTE, 4 * lanes)) for x in others)
        pieces.append(emit(builder, own, *as_bytes))
    return pieces[0] if lanes == LANES else _pick(builder, range(LANES), *pieces)


def _pick(builder: Any, lanes: range, first: Any, second: Any = None) -> Any:
    return builder.shuffle_vector(first, second or first, ir.VectorType(INT, len(lanes))([*lanes]))


def _vnni(builder: Any, total: Any, weights: Any, values: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
    return emit_call(builder, name, total.type, total, weights, values)


def _avx2(builder: Any, total: Any, weights: Any, values: Any) -> Any:
    """The weight's sign moves to the value. Two products of at most 127 x 127 fit in 16 bits."""
    shorts = ir.VectorType(_SHORT, 16)
    sizes = emit_call(builder, "llvm.abs.v32i8", weights.type, weights, ir.IntType(1)(0))
    signed = emit_call(builder, "llvm.x86.avx2.psign.b", values.type, values, weights)
    pairs = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, sizes, signed)
    fours = emit_call(builder, "llvm.x86.avx2.pmadd.wd", total.type, pairs, shorts(1))
    return builder.add(total, fours)


def _sdot(builder: Any, total: Any, weights: Any, values: Any) -> Any:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return emit_call(builder, name, total.type, total, weights, values)


def _portable(builder: Any, total: Any, weights: Any, values: Any) -> Any:
    wide = ir.VectorType(INT, 4 * LANES)
    products = builder.mul(builder.sext(weights, wide), builder.sext(values, wide))
    for byte in range(4):
        total = builder.add(total, _pick(builder, range(byte, 4 * LANES, 4), products))
    return total


# The words that each takes at once.
_DOTS: dict[str, tuple[int, Callable[..., Any]]] = {
    "vnni": (LANES, _vnni),
    "avx2": (8, _avx2),
    "sdot": (4, _sdot),
    "portable": (LANES, _portable),
}
