"""The recurrent layers in plain torch, a token at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from warmroute_kernels.interface import Batch
from warmroute_kernels.state_layout import LayerState


def short_conv(x: Tensor, weight: Tensor, state: LayerState, batch: Batch) -> Tensor:
    heads = state.heads
    tiles, size = range(heads.matrix_tiles, heads.layer_tiles), weight[1:].numel()
    out = torch.empty(len(x), heads.channels, device=x.device)
    for token, floats in _each_token(state, tiles, batch):
        history = floats[:size].view(-1, heads.channels)
        inputs = torch.cat([history, x[token, None, : heads.channels].float()])
        out[token] = F.silu((inputs * weight).sum(0))
        history.copy_(inputs[1:])
    return out.to(x.dtype)


def delta_rule(
    qkv: Tensor, gates: Tensor, decay: Tensor, state: LayerState, batch: Batch
) -> Tensor:
    heads, (rate, bias), (b, a) = state.heads, decay, gates.float().chunk(2, -1)
    qk, v = qkv.float().tensor_split([2 * heads.key * heads.key_size], -1)
    qk = qk.view(len(qkv), 2, heads.key, -1).repeat_interleave(heads.value // heads.key, 2)
    q, k = (qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).unbind(1)
    v = v.view(len(qkv), heads.value, -1, heads.tile_columns)
    kept, beta, out = (-rate * F.softplus(a + bias)).exp(), b.sigmoid(), torch.empty_like(v)
    for token, floats in _each_token(state, range(heads.matrix_tiles), batch):
        matrices = floats.view(heads.value, -1, heads.key_size, heads.tile_columns)
        matrices *= kept[token, :, None, None, None]
        error = v[token] - torch.einsum("hk,htkc->htc", k[token], matrices)
        matrices += torch.einsum("h,hk,htc->htkc", beta[token], k[token], error)
        out[token] = torch.einsum("hk,htkc->htc", q[token], matrices) * heads.key_size**-0.5
    return out.flatten(1).to(qkv.dtype)


def _each_token(state: LayerState, tiles: range, batch: Batch) -> Iterator[tuple[int, Tensor]]:
    """Yield each token with these tiles of its sequence's state, to update in place. Store them."""
    tables, per_page = batch.state_tables, state.tiles_per_page
    assert tables
    pool = state.pool[:, : per_page * state.heads.tile_floats].unflatten(1, (per_page, -1))
    columns, places = np.divmod(state.first_tile + np.array(tiles), per_page)
    snapshots = dict(zip(tables.snapshot_tokens.tolist(), tables.snapshot_pages, strict=True))

    def index(table: NDArray[np.int32]) -> tuple[list[int], list[int]]:
        return table[columns].tolist(), places.tolist()

    for table, (start, end) in zip(tables.pages, pairwise(batch.starts.tolist()), strict=True):
        own = pool[index(table)]
        if not batch.positions[start]:
            own.zero_()
        for token in range(start, end):
            yield token, own.view(-1)
            if token in snapshots:
                pool[index(snapshots[token])] = own
        pool[index(table)] = own
