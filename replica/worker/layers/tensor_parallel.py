"""Tensor parallelism: which part of the model a rank holds, and how ranks join their results.

Every rank gets the same steps and, with the logits gathered, samples the same tokens.
"""

import os
import socket
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from replica.model_config.architecture import Architecture
from warmroute_kernels.interface import Array, Heads


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def join(self, meeting_file: str, device: torch.device) -> Self:
        """Wait for the other ranks. They share a machine, so nothing listens beyond loopback."""
        if self.ranks > 1:
            loopback = socket.if_indextoname(1)
            for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                os.environ.setdefault(variable, loopback)
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=FileStore(meeting_file, self.ranks),
                rank=self.rank,
                world_size=self.ranks,
                device_id=device if device.type == "cuda" else None,
            )
        return self

    def heads(self, shape: Architecture) -> Heads:
        kv = max(1, shape.kv_heads // self.ranks)
        return Heads(shape.query_heads // self.ranks, kv, shape.head_size)

    def part(self, count: int, unit: int = 1) -> slice:
        """This rank's share of `count` runs of `unit`. With too few, neighbours hold the same."""
        first = count * self.rank // self.ranks
        last = max(first + 1, count * (self.rank + 1) // self.ranks)
        return slice(first * unit, last * unit)

    def sum(self, x: Array) -> Array:
        if self.ranks > 1:
            dist.all_reduce(torch.as_tensor(x))
        return x

    def parts(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor."""
        if self.ranks == 1:
            return [own]
        parts = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(parts, own)
        return parts

    def gather(self, columns: torch.Tensor, count: int) -> torch.Tensor:
        """Join each rank's `part` of `count` columns, which it has padded to the widest."""
        parts = self.parts(columns)
        spans = (Shard(rank, self.ranks).part(count) for rank in range(self.ranks))
        return torch.cat([p[:, : s.stop - s.start] for p, s in zip(parts, spans, strict=True)], 1)

    def least(self, value: float, device: torch.device) -> float:
        """Agree on a measured figure. Ranks that acted on their own would run different batches."""
        if self.ranks == 1:
            return value
        agreed = torch.tensor(value, dtype=torch.float64, device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
        return agreed.item()
