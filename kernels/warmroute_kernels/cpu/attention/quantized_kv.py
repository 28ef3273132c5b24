"""Pages of 8-bit and 4-bit codes. Attention widens one at a time, into the plain page's layout.

A page's codes are in that layout's order, in rows of 16. With 4 bits, two rows share their bytes.
Its words follow: [keys or values, groups, PAGE]. The cache's type is int8, or uint8 for 4 bits.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from warmroute_kernels.cpu.metadata import TOKENS, parts
from warmroute_kernels.cpu.simd.target import inline, routine, versioned
from warmroute_kernels.cpu.simd.unpack import as_words, load_codes, load_halves
from warmroute_kernels.cpu.simd.vector import WIDTH, Pointer, at, fma, padded, store
from warmroute_kernels.cpu.work_stealing import ITEM, take
from warmroute_kernels.interface import PAGE
from warmroute_kernels.quantized_kv import MIN_SCALE

STORED = {8: np.int8, 4: np.uint8}


def page_bytes(size: int, bits: int, groups: int) -> int:
    return PAGE * ((size + int(padded.py_func(size))) * bits // 8 + 8 * groups)


@intrinsic
def _bits(_: Any, page: Any) -> Any:
    bits = 8 if page.dtype == types.int8 else 4
    return types.intp(page), lambda context, *_: context.get_constant(types.intp, bits)


@inline
def _words(page: Pointer, page_size: int, size: int) -> Any:
    """Return where they are, and the groups in a head."""
    codes = PAGE * (size + padded(size)) * _bits(page) // 8
    return as_words(at(page, codes)), (page_size - codes) // (8 * PAGE)


@inline
def _widen(page: Pointer, rows: Any, scale: Any, zero: Any, target: Pointer) -> None:
    """`rows` is an even first row and an even count."""
    first, count = rows
    for row in range(0, count, 2):
        if _bits(page) == 8:
            low = load_codes(at(page, (first + row) * WIDTH), 0, 255)
            high = load_codes(at(page, (first + row + 1) * WIDTH), 0, 255)
        else:
            both = at(page, (first + row) * (WIDTH // 2))
            low, high = load_codes(both, 0, 15), load_codes(both, 4, 15)
        store(at(target, row * WIDTH), fma(low, scale, zero))
        store(at(target, (row + 1) * WIDTH), fma(high, scale, zero))


@routine
def widen_keys(page: Pointer, page_size: int, size: int, target: Pointer) -> None:
    words, groups = _words(page, page_size, size)
    rows = size // groups
    for group in range(groups):
        scale, zero = load_halves(at(words, group * PAGE), 1)
        _widen(page, (group * rows, rows), scale, zero, at(target, group * rows * WIDTH))


@routine
def widen_values(page: Pointer, page_size: int, size: int, tokens: int, target: Pointer) -> None:
    words, groups = _words(page, page_size, size)
    rows = padded(size) // WIDTH // groups
    for token in range(tokens):
        for group in range(groups):
            scale, zero = load_halves(at(words, (groups + group) * PAGE + token), 0)
            row = (token * groups + group) * rows
            _widen(page, (size + row, rows), scale, zero, at(target, row * WIDTH))


@versioned
def write(seat: Any, step: Any, qkv: Any, width: int, size: int, cache: Any, shape: Any) -> None:
    """Store keys that are already rotated, and values."""
    kv_heads, pages, page_size = shape[0], shape[1], shape[2]
    slots = parts(step)[1]
    while take(seat, step[TOKENS]):
        keys, slot = at(qkv, (seat[ITEM] + 1) * width - 2 * kv_heads * size), slots[seat[ITEM]]
        for head in range(kv_heads if slot >= 0 else 0):
            page, token = at(cache, (head * pages + slot // PAGE) * page_size), slot % PAGE
            words, groups = _words(page, page_size, size)
            key, value, count = (
                at(keys, head * size),
                at(keys, (kv_heads + head) * size),
                size // groups,
            )
            for group in range(groups):
                d = group * count
                place = d * PAGE + token
                words[group * PAGE + token] = _store(at(key, d), count, page, place, PAGE)
                place = size * PAGE + token * padded(size) + d
                words[(groups + group) * PAGE + token] = _store(at(value, d), count, page, place, 1)


@routine
def _store(x: Pointer, count: int, page: Pointer, place: int, stride: int) -> Any:
    """Quantize a group into the places that a plain page would give it. Return its word."""
    low = high = x[0]
    for d in range(count):
        low, high = min(low, x[d]), max(high, x[d])
    top = np.float32((1 << _bits(page)) - 1)
    zero_bits = np.uint32((np.float32(low).view(np.uint32) + (low < 0) * 0xFFFF) & 0xFFFF0000)
    zero = zero_bits.view(np.float32)
    least = np.float32(max((high - zero) / top, np.float32(MIN_SCALE)))
    scale_bits = np.uint32((least.view(np.uint32) + 0xFFFF) & 0xFFFF0000)
    scale = scale_bits.view(np.float32)
    for d in range(count):
        code, index = (
            np.int32(min((x[d] - zero) / scale + np.float32(0.5), top)),
            place + d * stride,
        )
        if _bits(page) == 8:
            page[index] = code
        else:
            byte, shift = index // (2 * WIDTH) * WIDTH + index % WIDTH, index // WIDTH % 2 * 4
            page[byte] = page[byte] & (0xF0 >> shift) | (code & 15) << shift
    return scale_bits | zero_bits >> 16
