"""Divides a model's layers into KV groups: sets of layers that share a block table.

Group 0 keeps every token's keys and values. The others keep only a sliding window's. All take their
blocks from one pool, so each group has as many layers as fit in a block of group 0.
"""

from typing import TypeAlias

from replica.model_config.architecture import Architecture

KVGroups: TypeAlias = tuple[tuple[int, ...], ...]  # each group's layers

# Of a model with windows in every layer, one in this many keeps all its tokens. Those blocks are
# the prefix tree, which the others hang from.
_ANCHOR_EVERY = 8
_MAX_PADDING = 1 / 3  # the memory that short sequences may lose to groups that are not full


def kv_groups(architecture: Architecture, ranks: int) -> KVGroups:
    layers, windows = tuple(range(architecture.num_kv_layers)), architecture.windows
    if linear := architecture.linear_attention:
        return (tuple(n for n in layers if n not in linear.layers),)
    full = tuple(n for n in layers if not windows[n]) or layers[::_ANCHOR_EVERY]
    windowed = tuple(n for n in layers if n not in full)
    if not windowed or architecture.transformers_backend:
        return (layers,)
    full_heads, window_heads = (
        (max(1, shape.kv_heads // ranks), shape.head_size)
        for shape in map(architecture.attention_shape, (full[0], windowed[0]))
    )
    size = max(1, len(full) * full_heads[0] * full_heads[1] // (window_heads[0] * window_heads[1]))
    groups = full, *(windowed[n : n + size] for n in range(0, len(windowed), size))
    is_wasteful = len(groups) * size > (1 + _MAX_PADDING) * len(layers)
    if full_heads == window_heads and (is_wasteful or max(windows) >= architecture.max_positions):
        return (layers,)
    return groups
