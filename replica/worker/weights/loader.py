"""Loads linear layers: this rank's shard of each, however it is quantized."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from replica.errors import SetupError
from replica.model_config.architecture import AttentionShape
from replica.model_config.spec import ModelSpec
from replica.worker.layers.linear import Linear, LoraTarget
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.quantization.readers import load_quantized
from replica.worker.quantization.stored import Part, StoredMatrix
from replica.worker.weights.checkpoint import Checkpoint
from replica.worker.weights.fusion import as_floats, fuse, take_rows
from warmroute_kernels.interface import Array, Kernels
from warmroute_kernels.weights import MIN_GROUP_SIZE, Matrix, QuantizedWeight

ALL = slice(None)
# Of the hidden state: its name, its number of outputs, and a rank's slice or indices of them.
Projection: TypeAlias = tuple[str, int, slice | torch.Tensor]


class Loader:
    """What a layer is built from."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, shard: Shard) -> None:
        if shard.rank == 0 and spec.settings.load_format != "dummy":
            spec.check_files()
        self.spec, self.config, self.kernels, self.shard = spec, spec.architecture, kernels, shard
        self.checkpoint = Checkpoint(spec, kernels.device)
        self.rope_tables: dict[AttentionShape, Array] = {}
        self.linears: list[Linear] = []  # that a LoRA adapter may change

    def mlp_part(self, size: int) -> slice:
        """This rank's part of an MLP's width. Quantized weights are cut between groups."""
        unit = math.gcd(size, MIN_GROUP_SIZE) if self.config.quantization else 1
        if size // unit < self.shard.world_size:
            raise SetupError(f"tensor_parallel_size is too large for an MLP of width {size}")
        return self.shard.partition(size // unit, unit)

    def linear(self, matrix: Matrix, bias: torch.Tensor | None, *targets: LoraTarget) -> Linear:
        self.linears.append(Linear(self.kernels, self.kernels.pack(matrix, bias), *targets))
        return self.linears[-1]

    def replicated(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Linear:
        """Every rank has all of it."""
        bias = self.checkpoint.load(f"{name}.bias", outputs) if has_bias else None
        shape = outputs, inputs
        return self.linear(self.matrix(name, shape), bias, LoraTarget(name, shape))

    def small(self, projections: Sequence[Projection], has_bias: bool = False) -> Linear:
        """Fuse the projections of a router or a gate, however they are stored.

        Rounding their inputs would change their choices, so they are not kept quantized.
        """
        matrix = torch.cat([self._floats(name, size)[part] for name, size, part in projections])
        bias = None
        if has_bias:
            bias = torch.cat([self.checkpoint.load(f"{n}.bias", s)[p] for n, s, p in projections])
        return self.linear(matrix, bias, *self._targets(projections))

    def column_parallel(self, projections: Sequence[Projection], has_bias: bool) -> Linear:
        """Fuse projections into one matrix. Ranks split the outputs. A projection may repeat."""
        matrices, biases = {}, {}
        for name, size, part in projections:
            if name not in matrices:
                matrices[name] = self._outputs(name, size, part)
                if has_bias:
                    biases[name] = self.checkpoint.load(f"{name}.bias", size)[part]
        names = [name for name, _, _ in projections]
        bias = torch.cat([biases[name] for name in names]) if has_bias else None
        module = names[0].rpartition(".")[0]
        fused = fuse([matrices[name] for name in names], module, self.checkpoint.dtype)
        return self.linear(fused, bias, *self._targets(projections))

    def row_parallel(self, name: str, inputs: int, part: slice, has_bias: bool) -> Linear:
        """Ranks split the inputs and sum their results, so one adds the bias."""
        hidden_size = self.config.hidden_size
        matrix = self.matrix(name, (hidden_size, inputs), (ALL, part))
        bias = self.checkpoint.load(f"{name}.bias", hidden_size) if has_bias else None
        target = LoraTarget(name, (hidden_size, inputs), inputs=part)
        return self.linear(matrix, bias if self.shard.rank == 0 else None, target)

    def matrix(self, name: str, shape: tuple[int, int], part: Part = (ALL, ALL)) -> Matrix:
        """Load `part` of [outputs, inputs]. A quantized checkpoint may leave some unquantized."""
        if weight := self.quantized(StoredMatrix(self.checkpoint, name, shape), part):
            return weight
        return self.checkpoint.load(f"{name}.weight", *shape, part=part)

    def quantized(self, stored: StoredMatrix, part: Part) -> QuantizedWeight | None:
        quantization = self.config.quantization
        return load_quantized(stored, quantization, part) if quantization else None

    def _floats(self, name: str, outputs: int) -> torch.Tensor:
        shape = outputs, self.config.hidden_size
        if self.checkpoint.is_dummy:
            return self.checkpoint.load(f"{name}.weight", *shape)
        return as_floats(self.matrix(name, shape), self.checkpoint.dtype)

    def _targets(self, projections: Sequence[Projection]) -> list[LoraTarget]:
        hidden_size = self.config.hidden_size
        return [LoraTarget(name, (size, hidden_size), part) for name, size, part in projections]

    def _outputs(self, name: str, size: int, part: slice | torch.Tensor) -> Matrix:
        shape = size, self.config.hidden_size
        if isinstance(part, slice):
            return self.matrix(name, shape, (part, ALL))
        span = slice(int(part.min()), int(part.max()) + 1)
        return take_rows(self.matrix(name, shape, (span, ALL)), part - span.start)
