"""Gated DeltaNet: linear attention, whose memory is a matrix for each head. Ranks split the heads.

It follows "Gated Delta Networks: Improving Mamba2 with Delta Rule" (Yang, Kautz and Hatamizadeh).
"""

import torch

from replica.model_config.architecture import LinearAttentionShape
from replica.worker.kv_cache import KVCache
from replica.worker.layers.linear import Linear
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.weights.loader import Loader
from warmroute_kernels.interface import Array, Plan


class GatedDeltaNet:
    def __init__(self, load: Loader, cache: KVCache, layer: int, interleaved: bool = False) -> None:
        """With `interleaved`, the checkpoint's projections are stored key head by key head."""
        shape, shard, constant = load.config.linear_attention, load.shard, load.kernels.constant
        assert shape
        name, heads = f"model.layers.{layer}.linear_attn", shard.delta_heads(shape)
        self._kernels, self._shard, self._eps = load.kernels, shard, load.config.norm_eps
        self._cache, self._layer, self._channels = cache, layer, heads.channels

        def parameter(key: str, *size: int) -> torch.Tensor:
            """Checkpoints keep some of these in float32, whatever their dtype."""
            return load.checkpoint.load(f"{name}.{key}", *size, dtype=torch.float32)

        load_projections = _interleaved_projections if interleaved else _projections
        self._qkvz_proj, self._ba_proj = load_projections(load, name, shape)
        conv = parameter("conv1d.weight", shape.channels, 1, shape.conv_width)
        self._conv = constant(conv[_own_channels(shard, shape), 0].T.contiguous())
        log_rates, biases = (parameter(key, shape.value_heads) for key in ("A_log", "dt_bias"))
        own = shard.partition(shape.value_heads)
        self._decay = constant(torch.stack([log_rates[own].exp(), biases[own]]))
        self._norm = constant(parameter("norm.weight", shape.value_size).repeat(heads.value, 1))
        values = shape.value_width, shard.partition(shape.value_heads, shape.value_size)
        self._out_proj = load.row_parallel(f"{name}.out_proj", *values, has_bias=False)

    def __call__(self, x: Array, plan: Plan) -> Array:
        ops, state = self._kernels, self._cache.states[self._layer]
        qkvz, ba = self._qkvz_proj(x), self._ba_proj(x)
        qkv = ops.short_conv(qkvz, self._conv, state, plan)
        x = ops.delta_rule(qkv, ba, self._decay, state, plan)
        ops.norm_heads(x, self._norm, self._eps)
        ops.gate(x, qkvz[:, self._channels :], silu=True)
        return self._shard.all_reduce(self._out_proj(x))


def _own_channels(shard: Shard, shape: LinearAttentionShape) -> torch.Tensor:
    """A rank's indices among all the queries, then keys, then values."""
    parts = torch.arange(shape.channels).tensor_split([shape.key_width, 2 * shape.key_width])
    return torch.cat([part[shard.partition(len(part))] for part in parts])


def _projections(load: Loader, name: str, shape: LinearAttentionShape) -> tuple[Linear, Linear]:
    """From Qwen3.5's four matrices."""
    shard, count = load.shard, shape.value_heads
    qkv = f"{name}.in_proj_qkv", shape.channels, _own_channels(shard, shape)
    z = f"{name}.in_proj_z", shape.value_width, shard.partition(count, shape.value_size)
    ba = [(f"{name}.in_proj_{key}", count, shard.partition(count)) for key in "ba"]
    return load.column_parallel([qkv, z], has_bias=False), load.small(ba)


def _interleaved_projections(
    load: Loader, name: str, shape: LinearAttentionShape
) -> tuple[Linear, Linear]:
    """From Qwen3-Next's two: a key head's q, k, v and z are together, and so are its b and a."""
    own, group = load.shard.partition(shape.key_heads), shape.value_heads // shape.key_heads

    def own_rows(sizes: list[int]) -> torch.Tensor:
        by_head = torch.arange(shape.key_heads * sum(sizes)).view(shape.key_heads, -1)
        return torch.cat([part.flatten() for part in by_head[own].split(sizes, 1)])

    rows = own_rows(2 * [shape.key_size] + 2 * [group * shape.value_size])
    qkvz = f"{name}.in_proj_qkvz", shape.channels + shape.value_width, rows
    ba = f"{name}.in_proj_ba", 2 * shape.value_heads, own_rows([group, group])
    return load.column_parallel([qkvz], has_bias=False), load.small([ba])
