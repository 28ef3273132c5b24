"""The memory of the KV cache and of recurrent states, and each layer's view of it."""

import torch

from replica.model_config.spec import ModelSpec
from replica.worker.layers.tensor_parallel import Shard
from warmroute_kernels.interface import PAGE_SIZE, Kernels, LayerCache, Pool
from warmroute_kernels.state_layout import DeltaHeads, LayerState


def pool_page_bytes(spec: ModelSpec, kernels: Kernels) -> int:
    """The size of a page in the pool, which holds any one KV group's layers, or part of a state."""
    full, *windowed = spec.kv_groups
    window_bytes = max(map(len, windowed), default=0) * kernels.window_page_bytes
    heads = _delta_heads(spec)
    tile_bytes = 4 * heads.tile_floats if heads else 0
    return max(len(full) * kernels.page_bytes, window_bytes, tile_bytes)


def num_state_blocks(spec: ModelSpec, kernels: Kernels) -> int:
    """The blocks that one sequence's recurrent state takes, or 0 if the model has none."""
    shape, heads = spec.architecture.linear_attention, _delta_heads(spec)
    if not (shape and heads):
        return 0
    pages = heads.num_pages(len(shape.layers), pool_page_bytes(spec, kernels))
    return -(-pages * PAGE_SIZE // spec.settings.block_size)


class KVCache:
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self._groups, self._kernels = spec.kv_groups, kernels
        self._page_bytes = pool_page_bytes(spec, kernels)
        self._linear, self._delta_heads = spec.architecture.linear_attention, _delta_heads(spec)
        self.layers: dict[int, tuple[LayerCache, int]] = {}  # each with its KV group
        self.states: dict[int, LayerState] = {}  # by layer

    def allocate(self, num_pages: int) -> Pool:
        """Replace the cache."""
        kernels = self._kernels
        if len(self._groups) == 1 and not self._linear:
            caches = kernels.new_cache(num_pages, len(self._groups[0]))
            self.layers = {layer: (cache, 0) for layer, cache in enumerate(caches)}
            return kernels.as_pool(caches)
        pool = kernels.new_shared_pool(num_pages, self._page_bytes)
        for group, layers in enumerate(self._groups):
            size = kernels.window_page_bytes if group else kernels.page_bytes
            for index, layer in enumerate(layers):
                self.layers[layer] = kernels.layer_cache(pool, index * size, group), group
        if self._linear and (heads := self._delta_heads):
            floats = pool[0].view(torch.float32)
            for index, layer in enumerate(self._linear.layers):
                self.states[layer] = LayerState(heads, floats, index * heads.layer_tiles)
        return pool


def _delta_heads(spec: ModelSpec) -> DeltaHeads | None:
    shape = spec.architecture.linear_attention
    return Shard(0, spec.settings.tensor_parallel_size).delta_heads(shape) if shape else None
