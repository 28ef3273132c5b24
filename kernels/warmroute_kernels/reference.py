"""The kernels in plain torch: slow, clear, and the oracle for the other two."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from warmroute_kernels.interface import (
    PAGE_SIZE,
    AWQWeight,
    Batch,
    Heads,
    Layers,
    Pool,
    SamplingRow,
    Weight,
)
from warmroute_kernels.quantized_kv import KVQuantFormat
from warmroute_kernels.sync_transfers import SyncTransfers


@dataclass(frozen=True)
class DeviceBatch:
    host: Batch
    positions: Tensor
    slot_mapping: Tensor
    pages: Tensor


class TorchKernels:
    """The code that the reference and Triton backends share.

    A layer's cache is [pages, keys or values, PAGE_SIZE, KV heads, head dim], unless quantized.
    """

    def __init__(
        self,
        heads: Heads,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> None:
        self.heads, self.dtype, self.kv_dtype = heads, dtype, kv_dtype
        self.device = torch.device(device)
        self.format = KVQuantFormat.of(heads, kv_dtype)
        unquantized_bytes = 2 * PAGE_SIZE * heads.kv * heads.size * kv_dtype.itemsize
        self.page_bytes = self.format.page_bytes(heads) if self.format else unquantized_bytes

    def new_cache(self, pages: int, layers: int = 1) -> Any:
        if self.format:
            return torch.empty(
                layers, pages, self.page_bytes, dtype=torch.uint8, device=self.device
            )
        shape = layers, pages, 2, PAGE_SIZE, self.heads.kv, self.heads.size
        return torch.empty(shape, dtype=self.kv_dtype, device=self.device)

    def as_pool(self, caches: Any) -> Pool:
        pool: Pool = caches.flatten(2).view(torch.int32)
        return pool

    def from_torch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def to_torch(self, array: Tensor) -> Tensor:
        return array.float()

    def argmax(self, rows: Tensor) -> Tensor:
        return rows.argmax(-1)


class ReferenceKernels(TorchKernels, SyncTransfers):
    def plan(self, batch: Batch) -> DeviceBatch:
        return DeviceBatch(
            batch, *map(self.upload, (batch.positions, batch.slot_mapping, batch.pages))
        )

    def capture(self, layers: Layers) -> Layers:
        return layers

    def pack(self, weight: Tensor | AWQWeight, bias: Tensor | None = None) -> Weight:
        matrix = weight if isinstance(weight, AWQWeight) else self.from_torch(weight)
        return matrix, None if bias is None else self.from_torch(bias)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        matrix, bias = weight
        if isinstance(matrix, AWQWeight):
            codes, zeros, scales = (part.float() for part in matrix)
            groups = codes.unflatten(1, (-1, matrix.group)) - zeros[..., None]
            matrix = self.from_torch((groups * scales[..., None]).flatten(1))
        return F.linear(x, matrix, bias)

    def add_norm(self, residual: Tensor, delta: Tensor | None, scale: Tensor, eps: float) -> Tensor:
        return _rms_norm(residual if delta is None else residual.add_(delta), eps) * scale

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        heads = self._split_heads(qkv)[:, : len(scales)]
        heads.copy_(_rms_norm(heads, eps) * scales)

    def rope_write(self, qkv: Tensor, rotations: Tensor, cache: Tensor, plan: DeviceBatch) -> None:
        rotated = self._split_heads(qkv)[:, : self.heads.query + self.heads.kv]
        cos, sin = rotations[plan.positions, None].float().chunk(2, -1)
        x1, x2 = rotated.float().chunk(2, -1)
        rotated.copy_(torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1))
        slots = plan.slot_mapping[plan.slot_mapping >= 0]
        kv = self._split_heads(qkv)[plan.slot_mapping >= 0, self.heads.query :].unflatten(
            1, (2, -1)
        )
        if self.format:
            self.format.write(self.heads, cache, slots, kv)
        else:
            cache[slots // PAGE_SIZE, :, slots % PAGE_SIZE] = kv.to(cache.dtype)

    def attend(self, qkv: Tensor, cache: Tensor, plan: DeviceBatch, window: int) -> Tensor:
        queries = self._split_heads(qkv)[:, : self.heads.query].float()
        outputs = []
        for table_start, (start, stop) in zip(
            plan.host.table_starts, pairwise(plan.host.starts), strict=False
        ):
            length = int(plan.host.positions[stop - 1]) + 1
            pages = cache[plan.pages[table_start : table_start + -(-length // PAGE_SIZE)]]
            pages = self.format.read(self.heads, pages) if self.format else pages
            kv = pages.transpose(0, 1).flatten(1, 2)[:, :length].float()
            keys, values = kv.repeat_interleave(self.heads.group, 2)
            scores = torch.einsum("qhd,khd->hqk", queries[start:stop], keys) / self.heads.size**0.5
            distance = plan.positions[start:stop, None] - torch.arange(length, device=self.device)
            masked = (distance < 0) | (distance >= (window or length))
            weights = scores.masked_fill(masked, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(outputs).flatten(1).to(qkv.dtype)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def edit_logits(
        self, logits: Tensor, starts: NDArray[np.int32], edits: NDArray[np.float32]
    ) -> None:
        rows = self.upload(np.repeat(np.arange(len(logits)), np.diff(starts)))
        tokens, bias, penalty, offset = self.upload(edits).T
        x = logits[rows, tokens.long()] + bias
        logits[rows, tokens.long()] = torch.where(x > 0, x / penalty, x * penalty) + offset

    def draw(self, logits: Tensor, draws: NDArray[np.float64]) -> Tensor:
        vocab, params, table = (
            logits.shape[1],
            map(SamplingRow._make, draws.tolist()),
            self.upload(draws),
        )
        logits = logits[table[:, 0].long()]
        temperature, top_k, top_p, min_p, uniform = table[:, 1:].split(1, 1)
        probs = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature.float()).softmax(-1)

        # Each filter reduces to a threshold: the smallest probability that it keeps.
        threshold = probs.amax(-1, keepdim=True) * min_p.float()
        if rows := [row for row, draw in enumerate(params) if draw.top_k < vocab or draw.top_p < 1]:
            sorted_probs = probs[rows].sort(-1, descending=True).values
            cdf, top_k_index = sorted_probs.cumsum(-1, dtype=torch.float64), top_k[rows].long() - 1
            top_p_index = torch.searchsorted(cdf, top_p[rows] * cdf.gather(1, top_k_index))
            threshold[rows] = threshold[rows].maximum(
                sorted_probs.gather(1, top_p_index.minimum(top_k_index))
            )
        cdf = probs.masked_fill_(probs < threshold, 0).cumsum(-1, dtype=torch.float64)
        return torch.searchsorted(cdf, uniform * cdf[:, -1:])[:, 0].clamp_(max=vocab - 1)

    def _split_heads(self, qkv: Tensor) -> Tensor:
        return qkv.view(len(qkv), -1, self.heads.size)


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)
