"""LoRA adapters in preallocated slots, in the layout that every backend reads.

A layer is one matmul of the base model. Its outputs have up to three parts, such as q, k and v,
and an adapter may give each part its own A and B. The kernels *shrink* a token with all of a
layer's As at once, and then *expand* each part's share of the result with its B.

Weights are stored as panels: a matrix's outputs are cut into strips of `panel` columns, and each
strip is [inputs, panel]. A slot holds an adapter's panels end to end, so a small adapter costs no
more to run for having a large slot. A layer's entry in `tables` says where they are, in rows:

    header  where the stacked As start, and the sum of the ranks
    parts   (rank, its offset in that sum, where B starts, first output, number of outputs)

`tiles` groups the step's tokens by slot. It is refilled in place, so one graph serves any batch:

    header  the number of tiles
    tiles   (slot, first index in `tokens`, number of tokens)
    tokens  those that have an adapter, by slot
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

MAX_PARTS = 3
A_START, TOTAL_RANK, HEADER_SIZE = 0, 1, 2
RANK, FIRST_RANK, B_START, FIRST_OUTPUT, OUTPUTS, PART_SIZE = range(6)
ENTRY_SIZE = HEADER_SIZE + MAX_PARTS * PART_SIZE
TILE_SIZE = 3

Ranks: TypeAlias = Sequence[Sequence[int]]  # an adapter's, by layer and part. 0 is no change.


class LoraLayer(NamedTuple):
    inputs: int
    outputs: tuple[int, ...]  # of each part


class LoraConfig(NamedTuple):
    layers: Sequence[LoraLayer]
    ranks: Sequence[Ranks]  # of the adapters that a slot must be able to hold
    num_slots: int
    max_tokens: int  # in a step
    dtype: torch.dtype


class LoraFactors(NamedTuple):
    """A part gains `scale * x @ a.T @ b.T`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class PackedAdapter(NamedTuple):
    """What a slot holds, in host memory."""

    weights: Tensor  # [rows, panel]
    table: Tensor  # [layers, ENTRY_SIZE]
    scales: Tensor  # [layers, MAX_PARTS]


class LoraSlots:
    panel = 16
    tile_tokens = 16

    def __init__(
        self, config: LoraConfig, device: torch.device, upload: Callable[[NDArray[Any]], Tensor]
    ) -> None:
        self.config, self._upload = config, upload
        layers, slots = config.layers, config.num_slots
        tables, sizes = zip(*map(self._lay_out, config.ranks), strict=True)
        # For each layer: the widest result of a shrink, in whole panels.
        self.shrunk_widths: list[int] = [
            self._panels(rank) * self.panel for rank in np.max(tables, 0)[:, TOTAL_RANK].tolist()
        ]
        self.weights = self._allocate((slots, max(sizes), self.panel), device)
        self.tables = torch.zeros(len(layers), slots, ENTRY_SIZE, dtype=torch.int32, device=device)
        self.scales = torch.zeros(len(layers), slots, MAX_PARTS, device=device)
        size = 1 + TILE_SIZE * self.max_tiles(config.max_tokens) + config.max_tokens
        self.tiles = torch.zeros(size, dtype=torch.int32, device=device)
        self._has_tiles = False

    def max_tiles(self, tokens: int) -> int:
        return min(tokens, tokens // self.tile_tokens + self.config.num_slots)

    def pack(self, layers: Sequence[Sequence[LoraFactors | None]]) -> PackedAdapter:
        """It changes no slot, so another thread may call it during a step."""
        table, rows = self._lay_out([[len(f.a) if f else 0 for f in parts] for parts in layers])
        weights = torch.empty(rows, self.panel, dtype=self.weights.dtype)
        scales, row = np.zeros((len(layers), MAX_PARTS), np.float32), 0
        for layer, parts in enumerate(layers):
            scales[layer, : len(parts)] = [f.scale if f else 0 for f in parts]
            if present := [*filter(None, parts)]:
                for matrix in torch.cat([f.a for f in present]), *(f.b for f in present):
                    panels = self._as_panels(matrix.to(self.config.dtype))
                    end = row + panels.numel() // self.panel
                    weights[row:end].view(panels.shape).copy_(panels)
                    row = end
        return PackedAdapter(weights, torch.from_numpy(table), torch.from_numpy(scales))

    def load(self, slot: int, adapter: PackedAdapter) -> None:
        """Steps that were launched earlier still see what the slot held."""
        self.weights[slot, : len(adapter.weights)].copy_(adapter.weights, non_blocking=True)
        self.tables[:, slot] = self._upload(adapter.table.numpy())
        self.scales[:, slot] = self._upload(adapter.scales.numpy())

    def assign(self, token_slots: NDArray[np.integer]) -> None:
        """Give each token of the next step its slot, or a negative number for none."""
        (tokens,) = (token_slots >= 0).nonzero()
        if not (len(tokens) or self._has_tiles):
            return
        tokens = tokens[token_slots[tokens].argsort(kind="stable")]
        slots = token_slots[tokens]
        places = np.arange(len(slots)) - slots.searchsorted(slots)  # among its slot's tokens
        (firsts,) = (places % self.tile_tokens == 0).nonzero()
        tiles = np.array([slots[firsts], firsts, np.diff(firsts, append=len(slots))]).T
        packed = np.concatenate([[len(tiles)], tiles.ravel(), tokens], dtype=np.int32)
        self.tiles[: len(packed)].copy_(self._upload(packed))
        self._has_tiles = bool(len(tokens))

    def _lay_out(self, ranks: Ranks) -> tuple[NDArray[np.int32], int]:
        """An adapter's table, and its number of rows."""
        table, row = np.zeros((len(ranks), ENTRY_SIZE), np.int32), 0
        for entry, layer, part_ranks in zip(table, self.config.layers, ranks, strict=True):
            fields = [row, sum(part_ranks)]
            row += self._panels(sum(part_ranks)) * layer.inputs
            for part, (rank, outputs) in enumerate(zip(part_ranks, layer.outputs, strict=True)):
                fields += rank, sum(part_ranks[:part]), row, sum(layer.outputs[:part]), outputs
                row += self._panels(outputs) * rank
            entry[: len(fields)] = fields
        return table, row

    def _panels(self, columns: int) -> int:
        return -(-columns // self.panel)

    def _allocate(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=self.config.dtype, device=device)

    def _as_panels(self, matrix: Tensor) -> Tensor:
        """View [outputs, inputs] as [panels, inputs, ...], padded with zeros."""
        padded = F.pad(matrix, (0, 0, 0, -len(matrix) % self.panel))
        return padded.reshape(-1, self.panel, matrix.shape[1]).mT
