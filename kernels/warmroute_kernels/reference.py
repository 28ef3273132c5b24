"""The kernels in plain torch: slow, clear, and the oracle for the other two."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from warmroute_kernels import reference_state
from warmroute_kernels.interface import (
    PAGE_SIZE,
    SILU,
    Activation,
    Batch,
    Experts,
    Heads,
    Layers,
    Pool,
    SamplingRow,
    Weight,
)
from warmroute_kernels.lora import LoraConfig
from warmroute_kernels.page_tables import page_tables_of, slot_mapping_of
from warmroute_kernels.quantized_kv import KVQuantFormat
from warmroute_kernels.reference_lora import ReferenceLoraSlots
from warmroute_kernels.state_layout import LayerState
from warmroute_kernels.sync_transfers import SyncTransfers
from warmroute_kernels.weights import Matrix, QuantizedWeight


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
        window_heads: Heads | None = None,
    ) -> None:
        self.heads, self.window_heads = heads, window_heads or heads
        self.dtype, self.kv_dtype, self.device = dtype, kv_dtype, torch.device(device)
        self.format = KVQuantFormat.of(heads, kv_dtype)
        self.page_bytes, self.window_page_bytes = map(self._page_bytes, (0, 1))

    def shape_of(self, kv_group: int) -> tuple[Heads, KVQuantFormat | None]:
        heads = self.window_heads if kv_group else self.heads
        return heads, KVQuantFormat.of(heads, self.kv_dtype)

    def new_cache(self, pages: int, layers: int = 1) -> Any:
        shape = layers, pages, self.page_bytes
        return self._as_pages(torch.empty(shape, dtype=torch.uint8, device=self.device), 0)

    def as_pool(self, caches: Any) -> Pool:
        pool: Pool = caches.flatten(2).view(torch.int32)
        return pool

    def new_shared_pool(self, pages: int, page_bytes: int) -> Pool:
        return torch.empty(1, pages, page_bytes // 4, dtype=torch.int32, device=self.device)

    def layer_cache(self, pool: Pool, offset: int, kv_group: int) -> Tensor:
        memory = pool[0].view(torch.uint8)[:, offset : offset + self._page_bytes(kv_group)]
        return self._as_pages(memory, kv_group)

    def _page_bytes(self, kv_group: int) -> int:
        heads, kv_format = self.shape_of(kv_group)
        if kv_format:
            return kv_format.page_bytes(heads)
        return 2 * PAGE_SIZE * heads.kv * heads.size * self.kv_dtype.itemsize

    def _as_pages(self, memory: Tensor, kv_group: int) -> Tensor:
        heads, kv_format = self.shape_of(kv_group)
        shape = 2, PAGE_SIZE, heads.kv, heads.size
        return memory if kv_format else torch.unflatten(memory.view(self.kv_dtype), -1, shape)

    def from_torch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32).contiguous()

    def to_torch(self, array: Tensor, softcap: float = 0.0) -> Tensor:
        return (array.float() / softcap).tanh() * softcap if softcap else array.float()

    def argmax(self, rows: Tensor) -> Tensor:
        return rows.argmax(-1)


class ReferenceKernels(TorchKernels, SyncTransfers):
    def plan(self, batch: Batch) -> Batch:
        return batch

    def capture(self, layers: Layers) -> Layers:
        return layers

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Weight:
        matrix = weight if isinstance(weight, QuantizedWeight) else self.from_torch(weight)
        return matrix, None if bias is None else self.from_torch(bias)

    def pack_experts(self, weights: Sequence[Matrix], biases: Tensor | None = None) -> Weight:
        return [self.pack(w, None if biases is None else biases[n]) for n, w in enumerate(weights)]

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        matrix, bias = weight
        if isinstance(matrix, QuantizedWeight):
            matrix = self.from_torch(matrix.dequantize())
        return F.linear(x, matrix, bias)

    def new_adapter_slots(self, config: LoraConfig) -> ReferenceLoraSlots:
        return ReferenceLoraSlots(config)

    def add_lora(self, out: Tensor, x: Tensor, slots: ReferenceLoraSlots, layer: int) -> None:
        slots.add(out, x, layer)

    def mixture(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        logits = router_logits.float()
        chosen = logits.sort(descending=True, stable=True).indices[:, : experts.top_k]
        shares = logits.softmax(-1).gather(1, chosen)
        if experts.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        if experts.scales is not None:
            shares = shares * experts.scales[chosen]
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, choices = (chosen == expert).nonzero().T
            gate_up = self.linear(x[tokens], experts.gate_up[expert])
            y = self.linear(self.act_mul(gate_up, experts.activation), experts.down[expert])
            out[tokens] += y * shares[tokens, choices, None]
        return out.to(x.dtype)

    def add_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        scale: Tensor,
        eps: float,
        multipliers: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        if delta is not None:
            residual.copy_(multipliers[0] * residual.float() + multipliers[1] * delta.float())
        return (_rms_norm(residual, eps) * scale).to(residual.dtype)

    def norm_heads(self, qkv: Tensor, scales: Tensor, eps: float) -> None:
        heads = qkv.view(len(qkv), -1, scales.shape[1])[:, : len(scales)]
        heads.copy_(_rms_norm(heads, eps) * scales)

    def rope_write(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Tensor | None,
        plan: Batch,
        kv_group: int = 0,
        query_scales: Tensor | None = None,
    ) -> None:
        (heads, kv_format), positions = self.shape_of(kv_group), self.upload(plan.positions)
        split = qkv.view(len(qkv), -1, heads.size)
        cos, sin = rotations[positions, None].float().chunk(2, -1)
        rotated = split[:, : heads.query + heads.kv].float()
        x1, x2, rest = rotated.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
        rotated = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], -1)
        if query_scales is not None:
            rotated[:, : heads.query] *= query_scales[positions, None, None]
        split[:, : heads.query + heads.kv] = rotated
        if cache is None:
            return
        written = self.upload(plan.slot_mapping >= 0)
        slots = self.upload(slot_mapping_of(plan, kv_group))[written]
        kv = split[written, heads.query :].unflatten(1, (2, -1))
        if kv_format:
            kv_format.write(heads, cache, slots, kv)
        else:
            cache[slots // PAGE_SIZE, :, slots % PAGE_SIZE] = kv.to(cache.dtype)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        plan: Batch,
        window: int,
        kv_group: int = 0,
        scale: float = 0.0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (heads, kv_format), positions = self.shape_of(kv_group), self.upload(plan.positions)
        queries, outputs = qkv.view(len(qkv), -1, heads.size)[:, : heads.query].float(), []
        table_offsets, tables = page_tables_of(plan, kv_group)
        for offset, (start, stop) in zip(table_offsets, pairwise(plan.starts), strict=True):
            first_page = max(0, plan.positions[start] + 1 - window) // PAGE_SIZE if window else 0
            begin, end = int(first_page) * PAGE_SIZE, int(plan.positions[stop - 1]) + 1
            pages = cache[self.upload(tables[offset + first_page : offset + -(-end // PAGE_SIZE)])]
            pages = kv_format.read(heads, pages) if kv_format else pages
            kv = pages.transpose(0, 1).flatten(1, 2)[:, : end - begin].float()
            keys, values = kv.repeat_interleave(heads.group, 2)
            scores = torch.einsum("qhd,khd->hqk", queries[start:stop], keys)
            scores = self.to_torch(scores * (scale or heads.size**-0.5), softcap)
            distance = positions[start:stop, None] - torch.arange(begin, end, device=self.device)
            scores = scores.masked_fill((distance < 0) | (distance >= (window or end)), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, stop - start, 1)], 2)
            weights = scores.softmax(-1)[..., : end - begin]
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(outputs).flatten(1).to(qkv.dtype)

    def act_mul(
        self, gate_up: Tensor, activation: Activation = SILU, up: Tensor | None = None
    ) -> Tensor:
        linear, cubic, limit, up_offset = activation
        gate, up = gate_up.chunk(2, -1) if up is None else (gate_up, up)
        gate, up = gate.float().clamp(max=limit), up.float().clamp(-limit, limit)
        gated = gate * torch.sigmoid(linear * gate + cubic * gate**3) * (up + up_offset)
        return gated.to(gate_up.dtype)

    def short_conv(self, x: Tensor, weight: Tensor, state: LayerState, plan: Batch) -> Tensor:
        return reference_state.short_conv(x, weight, state, plan)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, state: LayerState, plan: Batch
    ) -> Tensor:
        return reference_state.delta_rule(qkv, gates, decay, state, plan)

    def gate(
        self, x: Tensor, gates: Tensor, silu: bool = False, addend: Tensor | None = None
    ) -> None:
        gated = x * (F.silu if silu else torch.sigmoid)(gates.float())
        x.copy_(gated if addend is None else gated + addend)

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


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)
