"""Where attention finds a page's keys and values: in place, or widened into scratch memory.

The choice is made by the cache's type when attention is compiled, so plain pages pay nothing.
`pages` is a KV head's first page, a page's length, the head size, and the scratch.
"""

from typing import Any

from numba import types
from numba.extending import overload

from warmroute_kernels.cpu.attention.quantized_kv import widen_keys, widen_values
from warmroute_kernels.cpu.simd.target import LANES, inline
from warmroute_kernels.cpu.simd.vector import Pointer, at
from warmroute_kernels.interface import PAGE

_CODES = types.int8, types.uint8
_INLINE = {"forceinline": True, "error_model": "numpy"}


@inline
def offset(pages: Any, table: Pointer, key: int, length: int) -> Any:
    """Where a token's plain key begins. Past the sequence's end, its last page stands in."""
    return table[min(key, length - 1) // PAGE] * pages[1] + key % PAGE


@inline
def stored(pages: Any, table: Pointer, key: int, length: int) -> Pointer:
    return at(pages[0], offset(pages, table, key, length))


def key_panel(pages: Any, table: Pointer, key: int, length: int) -> Any:
    """A panel of keys from the start of a page on, as `tile.multiply` takes it."""


def value_page(pages: Any, table: Pointer, key: int, length: int) -> Pointer:
    """The values of the page that starts at `key`."""


def _plain_keys(pages: Any, table: Pointer, key: int, length: int) -> Any:
    gap = offset(pages, table, key + LANES, length) - offset(pages, table, key, length)
    return stored(pages, table, key, length), PAGE, gap


def _widened_keys(pages: Any, table: Pointer, key: int, length: int) -> Any:
    _, page_size, size, scratch = pages
    for n in range(2 * LANES // PAGE):
        page = stored(pages, table, key + n * PAGE, length)
        widen_keys(page, page_size, size, at(scratch, n * size * PAGE))
    return scratch, PAGE, size * PAGE if LANES == PAGE else LANES


def _plain_values(pages: Any, table: Pointer, key: int, length: int) -> Pointer:
    return at(stored(pages, table, key, length), pages[2] * PAGE)


def _widened_values(pages: Any, table: Pointer, key: int, length: int) -> Pointer:
    _, page_size, size, scratch = pages
    widen_values(
        stored(pages, table, key, length), page_size, size, min(PAGE, length - key), scratch
    )
    return scratch


@overload(key_panel, jit_options=_INLINE)
def _key_panel(pages: Any, table: Pointer, key: int, length: int) -> Any:
    return _widened_keys if pages[0].dtype in _CODES else _plain_keys


@overload(value_page, jit_options=_INLINE)
def _value_page(pages: Any, table: Pointer, key: int, length: int) -> Any:
    return _widened_values if pages[0].dtype in _CODES else _plain_values
