"""Self-attention over the paged KV cache. Ranks split the heads."""

import torch

from replica.worker.kv_cache import KVCache
from replica.worker.layers.rotary import rotations
from replica.worker.weights.loader import Loader, Projection
from warmroute_kernels.interface import Array, Plan


class Attention:
    def __init__(
        self,
        load: Loader,
        cache: KVCache,
        layer: int,
        *,
        scale: float = 0.0,
        softcap: float = 0.0,
        has_sinks: bool = False,
        query_scales: Array | None = None,
        norm_offset: float = 0.0,
        norms_values: bool = False,
        values_are_keys: bool = False,
    ) -> None:
        """The first four options are as in `Kernels`. QK norm's scales are `norm_offset` more than
        their tensors. With `values_are_keys`, one projection gives both, before their norms."""
        config, shard, name = load.config, load.shard, f"model.layers.{layer}.self_attn"
        shape, heads = config.attention_shape(layer), shard.heads(config, layer)
        self._kernels, self._shard, self._eps = load.kernels, shard, config.norm_eps
        self._cache, self._kv_layer = cache, config.kv_source(layer)
        self._has_kv, self._window = self._kv_layer == layer, config.windows[layer]
        self._scale, self._softcap, self._query_scales = scale, softcap, query_scales
        self._rotations = rotations(load, shape)

        queries = config.query_heads * heads.size, shard.partition(config.query_heads, heads.size)
        keys = shape.kv_heads * heads.size, shard.partition(shape.kv_heads, heads.size)
        q_proj: Projection = f"{name}.q_proj", *queries
        self._gate_proj = None
        if config.gated_attention:
            q_proj, gate_proj = _queries_and_gates(load, f"{name}.q_proj", heads.size)
            self._gate_proj = load.column_parallel([gate_proj], config.qkv_bias)
        projections, normed = [q_proj], {"q_norm": heads.query}
        if self._has_kv:
            projections.append((f"{name}.k_proj", *keys))
            projections.append((f"{name}.{'k' if values_are_keys else 'v'}_proj", *keys))
            normed["k_norm"] = heads.kv
        else:  # checkpoints may have the tensors all the same
            load.checkpoint.skip(f"{name}.k_", f"{name}.v_")
        self._qkv_proj = load.column_parallel(projections, config.qkv_bias)
        self._o_proj = load.row_parallel(f"{name}.o_proj", *queries, config.output_bias)

        self._head_norms = self._sinks = None
        if config.head_norms:
            scales = [
                (
                    norm_offset + load.checkpoint.load(f"{name}.{norm}.weight", heads.size).float()
                ).expand(count, -1)
                for norm, count in normed.items()
            ]
            if norms_values and self._has_kv:
                scales.append(torch.ones_like(scales[-1]))
            self._head_norms = load.kernels.constant(torch.cat(scales))
        if has_sinks:
            own = (shard.partition(config.query_heads),)
            sinks = load.checkpoint.load(f"{name}.sinks", config.query_heads, part=own)
            self._sinks = load.kernels.constant(sinks)

    def __call__(self, x: Array, plan: Plan) -> Array:
        ops, (cache, group) = self._kernels, self._cache.layers[self._kv_layer]
        qkv = self._qkv_proj(x)
        if self._head_norms is not None:
            ops.norm_heads(qkv, self._head_norms, self._eps)
        written = cache if self._has_kv else None
        ops.rope_write(qkv, self._rotations, written, plan, group, self._query_scales)
        scoring = self._scale, self._softcap, self._sinks
        out = ops.attend(qkv, cache, plan, self._window, group, *scoring)
        if self._gate_proj is not None:
            ops.gate(out, self._gate_proj(x))
        return self._shard.all_reduce(self._o_proj(out))


def _queries_and_gates(load: Loader, name: str, head_size: int) -> tuple[Projection, Projection]:
    """The two halves of a matrix in which each head's gate follows its query."""
    count = load.config.query_heads
    rows = torch.arange(outputs := 2 * count * head_size).view(count, 2, head_size)
    queries, gates = rows[load.shard.partition(count)].unbind(1)
    return (name, outputs, queries.flatten()), (name, outputs, gates.flatten())
