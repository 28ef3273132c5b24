"""Pointers and a vector of 16 float32 values, for use inside Numba functions.

Nothing here checks bounds. A pointer to uint16 holds float16 values. The vector has the same
width on every processor, so sums are taken in the same order everywhere.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from warmroute_kernels.cpu.simd.float16 import emit_narrow, emit_widen
from warmroute_kernels.cpu.simd.target import inline

Pointer: TypeAlias = Any
Vector: TypeAlias = Any

WIDTH = 16
FLOAT, INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(FLOAT, WIDTH), ir.VectorType(INT, WIDTH)
ROUNDING_MAGIC = 1.5 * 2**23  # adding it rounds a float32 to an integer, held in the low bits
_FLOAT16_MAX = 65504.0
_EXP_FLOOR = -60.0  # far enough from the subnormal numbers, which are slow

VECTOR = type("VectorType", (types.Type,), {})("Vector")
register_model(type(VECTOR))(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


@inline
def padded_head_dim(head_dim: int) -> int:
    """The stored length of a value vector: a whole number of panels on any CPU."""
    return head_dim + -head_dim % 32


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def emit_load(builder: Any, pointer: Any, element: Any, lanes: int) -> Any:
    """Load `lanes` values of the Numba type `element` as float32."""
    stored = ir.VectorType(ir.IntType(16) if element == types.uint16 else FLOAT, lanes)
    values = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=2)
    return emit_widen(builder, values) if element == types.uint16 else values


def emit_store(builder: Any, pointer: Any, values: Any) -> None:
    builder.store(values, builder.bitcast(pointer, values.type.as_pointer()), align=4)


def _intrinsic_impl(signature: Any, emit: Callable[..., Any]) -> Any:
    """The return value of an intrinsic whose code is `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """Point `offset` elements past a pointer, or past the start of a contiguous array."""
    if isinstance(base, types.Array) and base.layout != "C":
        return None

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        start, steps = arguments
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [steps])

    return types.CPointer(base.dtype)(base, types.intp), generate


@intrinsic
def cast_like(_: Any, pointer: Any, like: Any) -> Any:
    """Reinterpret a pointer as one to the same type of element as `like`."""
    return _intrinsic_impl(like(pointer, like), lambda b, p, other: b.bitcast(p, other.type))


@intrinsic
def itemsize(_: Any, pointer: Any) -> Any:
    return _intrinsic_impl(
        types.intp(pointer), lambda *_: cgutils.intp_t(pointer.dtype.bitwidth // 8)
    )


@intrinsic
def copy(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` elements between places that do not overlap."""
    return _intrinsic_impl(
        types.void(source, source, types.intp),
        lambda b, *arguments: cgutils.raw_memcpy(b, *arguments, source.dtype.bitwidth // 8),
    )


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    return _intrinsic_impl(VECTOR(pointer), lambda b, p: emit_load(b, p, pointer.dtype, WIDTH))


@intrinsic
def load_masked(_: Any, pointer: Any, count: Any) -> Any:
    """Load the first `count` float32 values, and fill the other lanes with zeros."""

    def emit(builder: Any, source: Any, lanes: Any) -> Any:
        limit = emit_splat(builder, builder.trunc(lanes, INT), WIDTH)
        mask = builder.icmp_signed("<", _INTS([*range(WIDTH)]), limit)
        name = f"llvm.masked.load.v{WIDTH}f32.p0"
        return emit_call(builder, name, _FLOATS, source, INT(4), mask, _FLOATS(0.0))

    return _intrinsic_impl(VECTOR(pointer, types.intp), emit)


@intrinsic
def store(_: Any, pointer: Any, values: Any) -> Any:
    return _intrinsic_impl(types.void(types.CPointer(types.float32), VECTOR), emit_store)


@intrinsic
def store_low_bytes(_: Any, pointer: Any, values: Any) -> Any:
    def emit(builder: Any, target: Any, x: Any) -> None:
        low = builder.trunc(builder.bitcast(x, _INTS), ir.VectorType(ir.IntType(8), WIDTH))
        emit_store(builder, target, low)

    return _intrinsic_impl(types.void(types.CPointer(types.int8), VECTOR), emit)


@intrinsic
def scatter(_: Any, pointer: Any, stride: Any, values: Any) -> Any:
    """Store the lanes `stride` apart. A float16 saturates instead of overflowing."""

    def emit(builder: Any, target: Any, gap: Any, x: Any) -> None:
        if pointer.dtype == types.uint16:
            for beyond, limit in (">", _FLOATS(_FLOAT16_MAX)), ("<", _FLOATS(-_FLOAT16_MAX)):
                x = builder.select(builder.fcmp_ordered(beyond, x, limit), limit, x)
            x = emit_narrow(builder, x)
        for lane in range(WIDTH):
            address = builder.gep(target, [builder.mul(gap, gap.type(lane))])
            builder.store(builder.extract_element(x, INT(lane)), address)

    return _intrinsic_impl(types.void(pointer, types.intp, VECTOR), emit)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _intrinsic_impl(VECTOR(types.float32), lambda b, x: emit_splat(b, x, WIDTH))


@intrinsic
def first(_: Any, values: Any) -> Any:
    return _intrinsic_impl(types.float32(VECTOR), lambda b, x: b.extract_element(x, INT(0)))


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z."""
    return _intrinsic_impl(
        VECTOR(VECTOR, VECTOR, VECTOR),
        lambda b, *values: emit_call(b, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, *values),
    )


def _emit_max(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    return _intrinsic_impl(VECTOR(VECTOR, VECTOR), _emit_max)


@intrinsic
def mask_below(_: Any, x: Any, limit: Any, values: Any) -> Any:
    """Return `values`, with 0 in the lanes where x is not at least `limit`."""
    return _intrinsic_impl(
        VECTOR(VECTOR, VECTOR, VECTOR),
        lambda b, x, limit, y: b.select(b.fcmp_ordered(">=", x, limit), y, _FLOATS(0.0)),
    )


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """An intrinsic that combines all lanes in a fixed order and leaves the result in each."""

    def emit(builder: Any, x: Any) -> Any:
        for distance in 8, 4, 2, 1:
            partners = _INTS([lane ^ distance for lane in range(WIDTH)])
            x = combine(builder, x, builder.shuffle_vector(x, x, partners))
        return x

    return intrinsic(lambda _, values: _intrinsic_impl(VECTOR(VECTOR), emit))


reduce_sum = _reduction(ir.IRBuilder.fadd)
reduce_max = _reduction(_emit_max)


def _overload_operator(symbol: Callable[[Any, Any], Any], emit: Callable[..., Any]) -> None:
    apply = intrinsic(lambda _, x, y: _intrinsic_impl(VECTOR(VECTOR, VECTOR), emit))
    overload(symbol, jit_options={"forceinline": True})(
        lambda x, y: (lambda x, y: apply(x, y)) if x == y == VECTOR else None
    )


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def _finish_exp(_: Any, x: Any, fraction: Any, rounded: Any) -> Any:
    """Add the low bits of `rounded` to `fraction`'s exponent; give 0 where x is under the floor."""

    def emit(builder: Any, x: Any, fraction: Any, rounded: Any) -> Any:
        power = builder.shl(builder.bitcast(rounded, _INTS), _INTS(23))
        scaled = builder.bitcast(builder.add(power, builder.bitcast(fraction, _INTS)), _FLOATS)
        tiny = builder.fcmp_ordered("<", x, _FLOATS(_EXP_FLOOR))
        return builder.select(tiny, _FLOATS(0.0), scaled)

    return _intrinsic_impl(VECTOR(VECTOR, VECTOR, VECTOR), emit)


@inline
def exp(x: Vector) -> Vector:
    """e ** x for x up to 80, to about one rounding error. It is exactly 1 at 0, and 0 at -inf."""
    magic = splat(ROUNDING_MAGIC)
    rounded = fma(x, splat(1 / np.log(2.0)), magic)
    exponent = rounded - magic
    # ln 2 in two parts, so that the product with the first is exact.
    remainder = fma(exponent, splat(2.12194440e-4), fma(exponent, splat(-0.693359375), x))
    series = fma(remainder, splat(1 / 720), splat(1 / 120))
    series = fma(fma(series, remainder, splat(1 / 24)), remainder, splat(1 / 6))
    series = fma(fma(series, remainder, splat(1 / 2)), remainder, splat(1.0))
    return _finish_exp(x, fma(series, remainder, splat(1.0)), rounded)


@inline
def minimum(limit: Vector, x: Vector) -> Vector:
    """As in `maximum`, a NaN in the second argument is kept."""
    zero = splat(0.0)
    return zero - maximum(zero - limit, zero - x)


@inline
def sigmoid(x: Vector) -> Vector:
    """It never falls under e ** -60, to stay clear of the subnormal numbers."""
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - maximum(splat(_EXP_FLOOR), x)))


@inline
def silu(x: Vector) -> Vector:
    """x * sigmoid(x), in a form that needs no more registers than `exp` does."""
    negated = splat(0.0) - maximum(splat(_EXP_FLOOR), x)
    return negated / (splat(-1.0) - exp(negated))


@inline
def log1p(x: Vector) -> Vector:
    """log(1 + x) for x from 0 to 1, by the series of 2 * atanh(x / (2 + x))."""
    ratio, series = x / (splat(2.0) + x), splat(0.0)
    for power in range(15, 0, -2):
        series = fma(series, ratio * ratio, splat(2 / power))
    return series * ratio


@inline
def soft_cap(x: Vector, cap: Any) -> Vector:
    """cap * tanh(x / cap)."""
    power = exp(minimum(splat(40.0), x * splat(2 / cap)))
    return splat(cap) * (power - splat(1.0)) / (power + splat(1.0))
