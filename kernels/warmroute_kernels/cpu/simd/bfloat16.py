"""Pairs of bfloat16 values: their type, rounding to them, and the vector dot products.

A dot product takes two neighbours along the depth at once, so operands are arrays of 32-bit pairs.
The array's dtype names the instruction, which is how a kernel is compiled for one or another.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from warmroute_kernels.cpu.simd.target import LANES
from warmroute_kernels.cpu.simd.vector import FLOAT, INT, VECTOR, emit_call, emit_splat, emit_store

_SHORT = ir.IntType(16)
_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
_EXPONENT, _QUIET_NAN = 0x7F800000, 0x7FC0


class Dot(NamedTuple):
    """A bfloat16 dot product. Each instruction rounds in its own way."""

    instruction: str
    emulated: bool  # by portable code with the documented rounding, several times slower

    def __str__(self) -> str:
        return "emulated " * self.emulated + self.instruction

    @property
    def pairs(self) -> np.dtype[Any]:
        return np.dtype([(str(self), np.uint32)])


class PairType(types.Type):  # type: ignore[misc]
    """The Numba type of `Dot.pairs`."""

    bitwidth = 32

    def __init__(self, dtype: np.dtype[Any]) -> None:
        (name,) = dtype.names or ()
        self.dot = Dot(name.removeprefix("emulated "), name.startswith("emulated "))
        super().__init__(f"pair for {name}")


register_model(PairType)(lambda manager, kind: models.PrimitiveModel(manager, kind, INT))


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _emit_round(builder: Any, dot: Dot, values: Any) -> Any:
    """From float32 values to the bits of the nearest bfloat16, with ties to even."""
    ints, shorts, halves = (ir.VectorType(t, values.type.count) for t in (INT, _SHORT, _BFLOAT))
    if not dot.emulated:
        return builder.bitcast(builder.fptrunc(values, halves), shorts)
    word = builder.bitcast(_emit_flush(builder, values), ints)
    is_odd = builder.and_(builder.lshr(word, ints(16)), ints(1))
    rounded = builder.lshr(builder.add(builder.add(word, is_odd), ints(0x7FFF)), ints(16))
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.trunc(builder.select(is_nan, ints(_QUIET_NAN), rounded), shorts)


def dot_of(pointer: Any) -> Dot | None:
    """The dot product for a Numba pointer's elements, if they are pairs."""
    return pointer.dtype.dot if isinstance(pointer.dtype, PairType) else None


@intrinsic
def depth_of(_: Any, b: Any, count: Any) -> Any:
    """The steps that a microkernel takes through `count` values of `b`, which must be even."""
    return types.intp(b, types.intp), lambda context, builder, _, arguments: builder.ashr(
        arguments[1], arguments[1].type(1 if dot_of(b) else 0)
    )


@intrinsic
def store_operand(_: Any, b: Any, row: Any, index: Any, values: Any) -> Any:
    """Store a vector from value `index` of a row that will be multiplied by `b`.

    For pairs it is rounded, and takes half the room. So a row can be converted in place, in order.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        _, start, offset, x = arguments
        x = _emit_round(builder, dot, x) if (dot := dot_of(b)) else x
        start = builder.bitcast(start, x.type.element.as_pointer())
        emit_store(builder, builder.gep(start, [offset]), x)

    return types.void(b, row, types.intp, VECTOR), generate


@intrinsic
def store_half(_: Any, pair: Any, half: Any, value: Any) -> Any:
    """Round a value into one half of a pair. Another thread may be writing the other half."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer, index, x = arguments
        bits = _emit_round(builder, pair.dtype.dot, emit_splat(builder, x, 1))
        target = builder.gep(builder.bitcast(pointer, _SHORT.as_pointer()), [index])
        builder.store(builder.extract_element(bits, INT(0)), target)

    return types.void(pair, types.intp, types.float32), generate


def emit_dot(builder: Any, dot: Dot, a: Any, b: Any, acc: Any) -> Any:
    """Add to each float32 lane of `acc` the dot product of that lane's pairs in `a` and `b`."""
    if dot.emulated:
        emulate = _emulate_bfdot if dot.instruction == "bfdot" else _emulate_vdpbf16ps
        return emulate(builder, acc, emit_halves(builder, a), emit_halves(builder, b))
    if dot.instruction == "vdpbf16ps":
        return _emit_instruction(builder, "llvm.x86.avx512bf16.dpbf16ps.512", acc, a, b)
    pieces = [
        _emit_instruction(
            builder,
            "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
            *(builder.shuffle_vector(x, x, ir.VectorType(INT, 4)(lanes)) for x in (acc, a, b)),
        )
        for lanes in ([0, 1, 2, 3], [4, 5, 6, 7])
    ]
    return builder.shuffle_vector(*pieces, _WORDS([*range(LANES)]))


def _emit_instruction(builder: Any, name: str, acc: Any, *pairs: Any) -> Any:
    halves = ir.VectorType(_BFLOAT, 2 * acc.type.count)
    return emit_call(builder, name, acc.type, acc, *(builder.bitcast(x, halves) for x in pairs))


def emit_halves(builder: Any, pairs: Any) -> list[Any]:
    """The first and the second value of each pair, as the instructions read them."""
    pairs = builder.bitcast(pairs, _WORDS)
    halves = builder.shl(pairs, _WORDS(16)), builder.and_(pairs, _WORDS(0xFFFF0000))
    return [_emit_flush(builder, builder.bitcast(half, _FLOATS)) for half in halves]


def _emit_flush(builder: Any, x: Any) -> Any:
    """All three instructions take a subnormal number as zero, and never give one."""
    ints = ir.VectorType(INT, x.type.count)
    exponent = builder.and_(builder.bitcast(x, ints), ints(_EXPONENT))
    return builder.select(builder.icmp_unsigned("==", exponent, ints(0)), x.type(0.0), x)


def emit_flushed_fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _emit_flush(builder, emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, x, y, z))


def _emulate_vdpbf16ps(builder: Any, acc: Any, a: Any, b: Any) -> Any:
    """Two FMAs that round to nearest, the second values first."""
    return emit_flushed_fma(builder, a[0], b[0], emit_flushed_fma(builder, a[1], b[1], acc))


def _emulate_bfdot(builder: Any, acc: Any, a: Any, b: Any) -> Any:
    """The products are exact. Their sum, and its sum with `acc`, are rounded to odd."""
    add = partial(_emit_add_to_odd, builder)
    products = (_emit_flush(builder, builder.fmul(x, y)) for x, y in zip(a, b, strict=True))
    return add(acc, add(*products))


def _emit_add_to_odd(builder: Any, x: Any, y: Any) -> Any:
    """An inexact sum is cut toward zero, and its last bit is set. TwoSum gives the error."""
    total = builder.fadd(x, y)
    y_part = builder.fsub(total, x)
    error = builder.fadd(builder.fsub(x, builder.fsub(total, y_part)), builder.fsub(y, y_part))
    bits = builder.bitcast(total, _WORDS)
    overshot = builder.lshr(builder.xor(bits, builder.bitcast(error, _WORDS)), _WORDS(31))
    odd = builder.bitcast(builder.or_(builder.sub(bits, overshot), _WORDS(1)), _FLOATS)
    inexact = builder.fcmp_ordered("!=", error, _FLOATS(0.0))
    return _emit_flush(builder, builder.select(inexact, odd, total))
