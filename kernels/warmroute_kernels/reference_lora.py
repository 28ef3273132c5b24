"""LoRA in plain torch. It keeps each adapter's matrices as they are, and uses no tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmroute_kernels.lora import LoraConfig, LoraFactors


class ReferenceLoraSlots:
    def __init__(self, config: LoraConfig) -> None:
        self.config, self._token_slots = config, np.empty(0, np.int64)
        self._adapters: dict[int, Sequence[Sequence[LoraFactors | None]]] = {}

    def pack(self, layers: Sequence[Sequence[LoraFactors | None]]) -> Any:
        return layers

    def load(self, slot: int, adapter: Any) -> None:
        self._adapters[slot] = adapter

    def assign(self, token_slots: NDArray[np.integer]) -> None:
        self._token_slots = token_slots.astype(np.int64)

    def add(self, out: Tensor, x: Tensor, layer: int) -> None:
        parts = out.split_with_sizes(self.config.layers[layer].outputs, 1)
        for slot, adapter in self._adapters.items():
            tokens = torch.from_numpy(np.flatnonzero(self._token_slots == slot)).to(x.device)
            for part, factors in zip(parts, adapter[layer], strict=True):
                if factors:
                    a, b = (m.to(x.device, self.config.dtype).float() for m in factors[:2])
                    change = factors.scale * (x[tokens].float() @ a.T @ b.T)
                    part[tokens] = (part[tokens] + change).to(out.dtype)
