"""Where a recurrent state lies in the pages of a shared pool.

A state is far larger than a page, so it is cut into tiles of float32, and a page holds a whole
number of them. Tiles are numbered through the layers. A layer has, in this order:

    for each value head, its [key size, value size] matrix as tiles of [key size, `tile_columns`]
    the convolution's last inputs, [width - 1, channels] with the oldest first, in whole tiles

The delta rule treats each column of a matrix alone, so a tile is also a unit of work.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

_MAX_TILE_COLUMNS = 32


@dataclass(frozen=True)
class DeltaHeads:
    """A rank's part of a Gated DeltaNet layer. A key head serves consecutive value heads."""

    key: int
    value: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys, then values."""
        return 2 * self.key * self.key_size + self.value * self.value_size

    @property
    def tile_columns(self) -> int:
        return math.gcd(self.value_size, _MAX_TILE_COLUMNS)

    @property
    def tile_floats(self) -> int:
        return self.key_size * self.tile_columns

    @property
    def matrix_tiles(self) -> int:
        """Of all of a layer's value heads."""
        return self.value * self.value_size // self.tile_columns

    @property
    def layer_tiles(self) -> int:
        return self.matrix_tiles + -(-(self.conv_width - 1) * self.channels // self.tile_floats)

    def num_pages(self, layers: int, page_bytes: int) -> int:
        """That a state takes."""
        return -(-layers * self.layer_tiles // (page_bytes // (4 * self.tile_floats)))


class LayerState(NamedTuple):
    """One layer's view of all the states in a pool.

    Its tile t is tile n = `first_tile` + t of a state. With that state's page table, it begins at
    `pool[table[n // tiles_per_page], n % tiles_per_page * heads.tile_floats]`.
    """

    heads: DeltaHeads
    pool: torch.Tensor  # float32 [pages, floats]
    first_tile: int

    @property
    def tiles_per_page(self) -> int:
        return self.pool.shape[1] // self.heads.tile_floats
