"""A layer's view of the states in a pool, as the kernels receive it. See `state_layout.py`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmroute_kernels.cpu.simd.target import inline
from warmroute_kernels.cpu.simd.vector import Pointer, at
from warmroute_kernels.state_layout import LayerState

# The fields of a layout. Sizes and strides count floats.
KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE, CONV_WIDTH, CHANNELS = range(6)
TILE_COLUMNS, TILE_FLOATS, MATRIX_TILES, _FIRST_TILE, _TILES_PER_PAGE, _PAGE_STRIDE = range(6, 12)


def state_arguments(state: LayerState) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The pool's first element, and the layout."""
    heads, pool = state.heads, state.pool
    shape = heads.key, heads.value, heads.key_size, heads.value_size, heads.conv_width
    tiles = heads.tile_columns, heads.tile_floats, heads.matrix_tiles
    place = state.first_tile, state.tiles_per_page, pool.stride(0)
    return pool.numpy()[:1, :1], np.array([*shape, heads.channels, *tiles, *place], np.int64)


@inline
def tile_of(pool: Pointer, layout: Pointer, table: Pointer, tile: int) -> Pointer:
    """One of the layer's tiles, in the state whose page table this is."""
    page, place = divmod(layout[_FIRST_TILE] + tile, layout[_TILES_PER_PAGE])
    return at(pool, table[page] * layout[_PAGE_STRIDE] + place * layout[TILE_FLOATS])
