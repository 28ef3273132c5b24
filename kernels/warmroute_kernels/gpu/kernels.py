"""The Triton kernels behind the common interface. The other operations are torch's own."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from warmroute_kernels.gpu import paged
from warmroute_kernels.interface import PAGE, Batch
from warmroute_kernels.reference import DeviceBatch, ReferenceKernels

_NO_WINDOW = 1 << 30
_DECODE_ROWS = 16  # the smallest product that tensor cores take
_PREFILL_ROWS = 64


class Launch(NamedTuple):
    rows: int  # query rows in one program
    tasks: Tensor  # [programs, 2]: a sequence, and the first of its rows


@dataclass(frozen=True)
class GpuPlan(DeviceBatch):
    launches: list[Launch]


class GpuKernels(ReferenceKernels):
    def plan(self, batch: Batch) -> GpuPlan:
        tasks: dict[int, list[tuple[int, int]]] = {}
        for sequence, rows in enumerate((np.diff(batch.starts) * self.heads.group).tolist()):
            step = _DECODE_ROWS if rows <= _DECODE_ROWS else _PREFILL_ROWS
            tasks.setdefault(step, []).extend((sequence, row) for row in range(0, rows, step))
        launches = [
            Launch(rows, torch.tensor(pairs, dtype=torch.int32, device=self.device))
            for rows, pairs in tasks.items()
        ]
        return GpuPlan(**vars(super().plan(batch)), launches=launches)

    def attend(self, qkv: Tensor, cache: Tensor, plan: DeviceBatch, window: int) -> Tensor:
        assert isinstance(plan, GpuPlan)
        heads = self.heads
        out = qkv.new_empty(len(qkv), heads.query * heads.size)
        block_d = max(16, triton.next_power_of_2(heads.size))
        key_bytes = block_d * max(qkv.element_size(), cache.element_size())
        for rows, tasks in plan.launches:
            paged.attend[len(tasks), heads.kv](
                qkv,
                cache[0],
                cache[1],
                out,
                tasks,
                plan.starts,
                plan.positions,
                plan.tables,
                plan.tables.stride(0),
                window or _NO_WINDOW,
                math.log2(math.e) / math.sqrt(heads.size),
                KV_HEADS=heads.kv,
                GROUP=heads.group,
                SIZE=heads.size,
                PAGE=PAGE,
                BLOCK_M=rows,
                BLOCK_N=64 if key_bytes <= 256 else 32,  # to fit shared memory
                BLOCK_D=block_d,
                num_warps=4 if key_bytes <= 256 else 8,
                num_stages=2,
                maxnreg=255,  # left to itself, the assembler spills to fit more programs
            )
        return out

    def _write(self, qkv: Tensor, cache: Tensor, plan: DeviceBatch) -> None:
        width = self.heads.kv * self.heads.size
        paged.write_kv[(len(qkv),)](
            qkv,
            cache[0],
            cache[1],
            plan.slots,
            QUERY_WIDTH=self.heads.query * self.heads.size,
            KV_WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
        )
