"""The int8 GEMM microkernel, on VNNI, AVX2, NEON's sdot or portable code."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmroute_kernels.cpu.simd.target import INT8_DOT, LANES
from warmroute_kernels.cpu.simd.tile import (
    PANEL,
    emit_in_register,
    emit_panel_row,
    emit_prefetch,
    emit_rolled_loop,
    emit_row_dispatch,
)
from warmroute_kernels.cpu.simd.vector import (
    FLOAT,
    INT,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)

GROUP_SIZE = 64
# The int32 words in one group of a panel: a word per column for every four values of k, then the
# columns' scales as bfloat16.
GROUP_WORDS = GROUP_SIZE // 4 * PANEL + LANES
# Without VNNI, AVX-512 multiplies bytes with AVX2's instructions, which reach only 16 registers.
_HAS_32_REGISTERS = LANES == 16 and INT8_DOT == "vnni"
TILE_ROWS = 6 if _HAS_32_REGISTERS else 4
WEIGHT_OFFSET = 128 if INT8_DOT == "vnni" else 0  # VNNI takes one side unsigned
_PREFETCH_WORDS = 1024

_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
_FMA = f"llvm.fmuladd.v{LANES}f32"
_BYTE, _SHORT = ir.IntType(8), ir.IntType(16)


@intrinsic
def microkernel(_: Any, rows: Any, groups: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute c = a @ b.

    a: pointers to int8 codes [rows, k], and to scales and compensation terms, each [rows, groups].
    b: a pointer to a panel.
    c: (pointer, row stride), float32 [rows, PANEL].
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        count, steps, left, right, out = arguments
        left, out = cgutils.unpack_tuple(builder, left), cgutils.unpack_tuple(builder, out)
        emit_row_dispatch(
            builder,
            count,
            TILE_ROWS,
            lambda tile_rows: _emit_tile(builder, tile_rows, steps, left, right, out),
        )

    return types.void(types.intp, types.intp, a, b, c), generate


def _emit_tile(builder: Any, rows: int, groups: Any, a: Any, b: Any, c: Any) -> None:
    (codes, scales, compensation), index = a, groups.type
    words = builder.bitcast(codes, INT.as_pointer())

    def advance(pointer: Any, count: Any, size: int = 1) -> Any:
        return builder.gep(pointer, [builder.mul(count, index(size))])

    def splat_at(pointer: Any) -> Any:
        return emit_splat(builder, builder.load(pointer), LANES)

    targets = [advance(advance(c[0], c[1], n // 2), index(n % 2 * LANES)) for n in range(2 * rows)]
    # The float accumulators change only once per group, so they live in c unless there are
    # registers to spare.
    float_accs = (
        [cgutils.alloca_once(builder, _FLOATS) for _ in targets] if _HAS_32_REGISTERS else targets
    )
    for acc in float_accs:
        emit_store(builder, acc, _FLOATS(0.0))
    int_accs = [cgutils.alloca_once(builder, _WORDS) for _ in float_accs]
    with cgutils.for_range(builder, groups) as group:
        group_indices = [
            builder.add(builder.mul(index(r), groups), group.index) for r in range(rows)
        ]
        weights = advance(b, group.index, GROUP_WORDS)
        for n, acc in enumerate(int_accs):
            builder.store(splat_at(advance(compensation, group_indices[n // 2])), acc)
        a_rows = [
            emit_in_register(builder, advance(words, group_index, GROUP_SIZE // 4))
            for group_index in group_indices
        ]
        with emit_rolled_loop(builder, index(GROUP_SIZE // 4)) as quad:
            columns = []
            for half in 0, LANES:
                pointer = advance(advance(weights, quad.index, PANEL), index(half))
                if half % 16 == 0:  # once for each cache line
                    emit_prefetch(builder, advance(pointer, index(_PREFETCH_WORDS)))
                columns.append(builder.load(builder.bitcast(pointer, _WORDS.as_pointer()), align=4))
            for n, acc in enumerate(int_accs):
                values = splat_at(advance(a_rows[n // 2], quad.index))
                builder.store(_emit_dot(builder, builder.load(acc), columns[n % 2], values), acc)
        emit_prefetch(builder, advance(weights, index(GROUP_WORDS - LANES + _PREFETCH_WORDS)))
        columns = emit_panel_row(
            builder, advance(weights, index(GROUP_WORDS - LANES)), None, types.uint32
        )
        for n, acc in enumerate(float_accs):
            scale = builder.fmul(columns[n % 2], splat_at(advance(scales, group_indices[n // 2])))
            before = emit_load(builder, acc, types.float32, LANES)
            terms = builder.sitofp(builder.load(int_accs[n]), _FLOATS), scale, before
            emit_store(builder, acc, emit_call(builder, _FMA, _FLOATS, *terms))

    for target, acc in zip(targets, float_accs, strict=True):
        emit_store(builder, target, emit_load(builder, acc, types.float32, LANES))


def _emit_dot(builder: Any, acc: Any, weights: Any, values: Any) -> Any:
    """Add to each int32 lane of `acc` the dot product of that lane's four weights and values."""
    lanes, emit = _DOTS[INT8_DOT]
    pieces = []
    for start in range(0, LANES, lanes):
        acc_part, *others = (
            _shuffle(builder, range(start, start + lanes), x) for x in (acc, weights, values)
        )
        as_bytes = (builder.bitcast(x, ir.VectorType(_BYTE, 4 * lanes)) for x in others)
        pieces.append(emit(builder, acc_part, *as_bytes))
    return pieces[0] if lanes == LANES else _shuffle(builder, range(LANES), *pieces)


def _shuffle(builder: Any, lanes: range, first: Any, second: Any = None) -> Any:
    return builder.shuffle_vector(first, second or first, ir.VectorType(INT, len(lanes))([*lanes]))


def _dot_vnni(builder: Any, acc: Any, weights: Any, values: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
    return emit_call(builder, name, acc.type, acc, weights, values)


def _dot_avx2(builder: Any, acc: Any, weights: Any, values: Any) -> Any:
    """vpmaddubsw takes one side unsigned, so move each weight's sign onto its value.

    The 16-bit sum of two products of at most 127 x 127 cannot saturate.
    """
    shorts = ir.VectorType(_SHORT, 16)
    magnitudes = emit_call(builder, "llvm.abs.v32i8", weights.type, weights, ir.IntType(1)(0))
    signed = emit_call(builder, "llvm.x86.avx2.psign.b", values.type, values, weights)
    pairs = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, magnitudes, signed)
    quads = emit_call(builder, "llvm.x86.avx2.pmadd.wd", acc.type, pairs, shorts(1))
    return builder.add(acc, quads)


def _dot_sdot(builder: Any, acc: Any, weights: Any, values: Any) -> Any:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return emit_call(builder, name, acc.type, acc, weights, values)


def _dot_portable(builder: Any, acc: Any, weights: Any, values: Any) -> Any:
    wide = ir.VectorType(INT, 4 * LANES)
    products = builder.mul(builder.sext(weights, wide), builder.sext(values, wide))
    for byte in range(4):
        acc = builder.add(acc, _shuffle(builder, range(byte, 4 * LANES, 4), products))
    return acc


# For each instruction family: the int32 lanes per instruction, and its emitter.
_DOTS: dict[str, tuple[int, Callable[..., Any]]] = {
    "vnni": (LANES, _dot_vnni),
    "avx2": (8, _dot_avx2),
    "sdot": (4, _dot_sdot),
    "portable": (LANES, _dot_portable),
}
