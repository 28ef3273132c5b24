"""The dense decoder's weights and forward pass."""

from dataclasses import dataclass
from typing import Any

import torch

from replica.errors import SetupError
from replica.model_config.architecture import Architecture
from replica.model_config.spec import ModelSpec
from replica.worker.inputs import Inputs
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.layers.vocabulary import Vocabulary
from replica.worker.models.checkpoint import Checkpoint
from replica.worker.quantization.awq import take_awq
from warmroute_kernels.interface import (
    Array,
    AWQWeight,
    Kernels,
    LayerCache,
    Layers,
    Plan,
    Pool,
    Weight,
)


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Array
    qkv: Weight
    head_norms: Array | None
    window: int
    output: Weight
    mlp_norm: Array
    gate_up: Weight
    down: Weight


class Decoder:
    def __init__(self, spec: ModelSpec, kernels: Kernels, shard: Shard) -> None:
        shape, checkpoint = spec.architecture, Checkpoint(spec, kernels.device)
        self._kernels, self._shard, self._eps = kernels, shard, shape.norm_eps
        self._vocabulary = Vocabulary(checkpoint, kernels, shape, shard)
        self.logits = self._vocabulary.logits
        self._layers = [
            _load_layer(checkpoint, kernels, shape, shard, n) for n in range(len(shape.windows))
        ]
        self._norm = kernels.from_torch(checkpoint.take("model.norm.weight", shape.hidden_size))
        checkpoint.check_all_read()

        angles = torch.arange(spec.max_length)[:, None] * torch.tensor(shape.rope_frequencies)
        rotations = torch.cat([angles.cos(), angles.sin()], 1) * shape.rope_scale
        self._rotations = kernels.from_torch(rotations)

        self.caches: list[LayerCache] = []
        self._captured: Layers = self._run_layers

    def allocate_cache(self, pages: int) -> Pool:
        """Replace the cache, and with it any recording that refers to it."""
        caches = self._kernels.new_cache(pages, len(self._layers))
        self.caches = list(caches)
        if self._shard.ranks == 1 or self._kernels.overlaps:  # a CPU's recording cannot hold gloo
            self._captured = self._kernels.capture(self._run_layers)
        return self._kernels.as_pool(caches)

    def forward(self, inputs: Inputs, plan: Plan) -> torch.Tensor:
        """Return each token's final hidden state, and store its keys and values."""
        embedded = self._vocabulary.embed(inputs.tokens)
        inputs.with_given(torch.as_tensor(embedded))
        return torch.as_tensor(self._captured(embedded, plan))

    def _run_layers(self, residual: Array, plan: Plan) -> Array:
        ops, eps, joined, x = self._kernels, self._eps, self._shard.sum, None
        for layer, cache in zip(self._layers, self.caches, strict=True):
            qkv = ops.linear(ops.add_norm(residual, x, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms is not None:
                ops.norm_heads(qkv, layer.head_norms, eps)
            ops.rope_write(qkv, self._rotations, cache, plan)
            x = joined(ops.linear(ops.attend(qkv, cache, plan, layer.window), layer.output))
            gate_up = ops.linear(ops.add_norm(residual, x, layer.mlp_norm, eps), layer.gate_up)
            x = joined(ops.linear(ops.silu_mul(gate_up), layer.down))
        return ops.add_norm(residual, x, self._norm, eps)


def _load_layer(
    checkpoint: Checkpoint, kernels: Kernels, shape: Architecture, shard: Shard, index: int
) -> Layer:
    hidden, head = shape.hidden_size, shape.head_size

    def take(name: str, *size: int, part: tuple[slice, ...] = ()) -> torch.Tensor:
        return checkpoint.take(f"model.layers.{index}.{name}", *size, part=part)

    def matrix(name: str, size: tuple[int, int], *part: slice) -> torch.Tensor | AWQWeight:
        path = f"model.layers.{index}.{name}"
        if shape.awq_group and f"{path}.weight" not in checkpoint:
            return take_awq(checkpoint, path, size, (part[0], part[1]), shape.awq_group)
        return checkpoint.take(f"{path}.weight", *size, part=part)

    def widening(module: str, bias: bool, unit: int, **counts: int) -> Weight:
        """One matrix for several projections of the same input. Ranks share out the outputs."""
        matrices, biases = [], []
        for letter, count in counts.items():
            name, own = f"{module}.{letter}_proj", shard.part(count, unit)
            matrices.append(matrix(name, (count * unit, hidden), own, slice(None)))
            biases += [take(f"{name}.bias", count * unit, part=(own,))] if bias else []
        return kernels.pack(_stacked(module, matrices), torch.cat(biases) if bias else None)

    def narrowing(name: str, bias: bool, unit: int, count: int) -> Weight:
        """Ranks share out the inputs and sum their results, so only one adds the bias."""
        weight = matrix(name, (hidden, count * unit), slice(None), shard.part(count, unit))
        offsets = take(f"{name}.bias", hidden) if bias else None
        return kernels.pack(weight, None if shard.rank else offsets)

    head_norms, own = None, shard.heads(shape)
    if shape.head_norms:
        for_queries = take("self_attn.q_norm.weight", head).expand(own.query, -1)
        for_keys = take("self_attn.k_norm.weight", head).expand(own.kv, -1)
        head_norms = kernels.from_torch(torch.cat([for_queries, for_keys]))
    queries, keys, mlp = shape.query_heads, shape.kv_heads, shape.mlp_size
    return Layer(
        attention_norm=kernels.from_torch(take("input_layernorm.weight", hidden)),
        qkv=widening("self_attn", shape.qkv_bias, head, q=queries, k=keys, v=keys),
        head_norms=head_norms,
        window=shape.windows[index],
        output=narrowing("self_attn.o_proj", shape.output_bias, head, queries),
        mlp_norm=kernels.from_torch(take("post_attention_layernorm.weight", hidden)),
        gate_up=widening("mlp", shape.mlp_bias, 1, gate=mlp, up=mlp),
        down=narrowing("mlp.down_proj", shape.mlp_bias, 1, mlp),
    )


def _stacked(module: str, matrices: list[Any]) -> torch.Tensor | AWQWeight:
    if len({isinstance(matrix, AWQWeight) for matrix in matrices}) > 1:
        raise SetupError(f"only some projections of {module} are quantized, which is not supported")
    if isinstance(matrices[0], AWQWeight):
        return AWQWeight(*map(torch.cat, zip(*matrices, strict=True)))
    return torch.cat(matrices)
