"""Tensor parallelism: which part of the model a rank holds, and the collectives between ranks.

Every rank gets the same steps and, with the logits gathered, samples the same tokens.
"""

import os
import socket
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from replica.model_config.architecture import Architecture, LinearAttentionShape
from warmroute_kernels.interface import Array, Heads
from warmroute_kernels.state_layout import DeltaHeads


@dataclass(frozen=True)
class Shard:
    """One rank of a tensor-parallel group of `ranks` workers."""

    rank: int = 0
    world_size: int = 1

    def join(self, rendezvous_file: str, device: torch.device) -> Self:
        """Join the process group. The ranks share a machine, so they listen on loopback only."""
        if self.world_size > 1:
            loopback = socket.if_indextoname(1)
            for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
                os.environ.setdefault(variable, loopback)
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=FileStore(rendezvous_file, self.world_size),
                rank=self.rank,
                world_size=self.world_size,
                device_id=device if device.type == "cuda" else None,
            )
        return self

    def heads(self, config: Architecture, layer: int | None = None) -> Heads:
        """This rank's attention heads: in a layer, or else in those with full attention."""
        shape = config if layer is None else config.attention_shape(layer)
        kv = max(1, shape.kv_heads // self.world_size)
        return Heads(config.query_heads // self.world_size, kv, shape.head_size)

    def delta_heads(self, shape: LinearAttentionShape) -> DeltaHeads:
        counts = shape.key_heads // self.world_size, shape.value_heads // self.world_size
        return DeltaHeads(*counts, shape.key_size, shape.value_size, shape.conv_width)

    def partition(self, count: int, unit: int = 1) -> slice:
        """This rank's slice of `count` items that are each `unit` wide.

        With fewer items than ranks, as KV heads can be, neighbouring ranks hold the same item.
        """
        start = count * self.rank // self.world_size
        end = max(start + 1, count * (self.rank + 1) // self.world_size)
        return slice(start * unit, end * unit)

    def all_reduce(self, x: Array) -> Array:
        """Sum over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(torch.as_tensor(x))
        return x

    def all_gather(self, local: torch.Tensor) -> list[torch.Tensor]:
        """Return every rank's tensor."""
        if self.world_size == 1:
            return [local]
        parts = [torch.empty_like(local) for _ in range(self.world_size)]
        dist.all_gather(parts, local)
        return parts

    def all_gather_columns(self, local: torch.Tensor, count: int) -> torch.Tensor:
        """Concatenate the ranks' partitions of `count` columns. Each is padded to the widest."""
        unpadded = []
        for rank, padded in enumerate(self.all_gather(local)):
            columns = Shard(rank, self.world_size).partition(count)
            unpadded.append(padded[:, : columns.stop - columns.start])
        return torch.cat(unpadded, 1)

    def all_reduce_min(self, value: float, device: torch.device) -> float:
        """The minimum of a measurement. Ranks that used their own would run different batches."""
        if self.world_size == 1:
            return value
        agreed = torch.tensor(value, dtype=torch.float64, device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
        return agreed.item()


UNSHARDED = Shard()
