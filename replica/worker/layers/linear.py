"""A linear layer: the base model's matmul, plus each token's LoRA adapter."""

from typing import NamedTuple

import torch

from warmroute_kernels.interface import AdapterSlots, Array, Kernels, Weight

ALL = slice(None)


class LoraTarget(NamedTuple):
    """A module of the checkpoint, and the part of it that this rank's layer computes."""

    name: str
    shape: tuple[int, int]  # of the whole module: outputs, inputs
    outputs: slice | torch.Tensor = ALL
    inputs: slice = ALL


class Linear:
    def __init__(self, kernels: Kernels, weight: Weight, *targets: LoraTarget) -> None:
        """`targets` are the modules that `weight` is fused from, in the order of its outputs."""
        self._kernels, self._weight, self.targets = kernels, weight, targets
        self.lora: tuple[AdapterSlots, int] | None = None  # if any adapter changes this layer

    def __call__(self, x: Array) -> Array:
        out = self._kernels.linear(x, self._weight)
        if self.lora:
            self._kernels.add_lora(out, x, *self.lora)
        return out
