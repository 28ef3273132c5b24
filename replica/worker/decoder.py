"""The dense decoder's weights and forward pass."""

from dataclasses import dataclass

import torch

from replica.model.architecture import Architecture
from replica.model.spec import ModelSpec
from replica.worker.weights import Checkpoint
from warmroute_kernels.interface import Array, Batch, Kernels, LayerCache, Plan, Weight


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
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        shape, checkpoint = spec.architecture, Checkpoint(spec)
        self._kernels, self._eps = kernels, shape.norm_eps
        table = shape.vocab_size, shape.hidden_size
        self._embeddings = checkpoint.take("model.embed_tokens.weight", *table).to(kernels.device)
        tied = shape.tied_embeddings and "lm_head.weight" not in checkpoint
        head = self._embeddings if tied else checkpoint.take("lm_head.weight", *table)
        self._head = kernels.pack(head)
        self.layers = [
            _load_layer(checkpoint, kernels, shape, n) for n in range(len(shape.windows))
        ]
        self._norm = kernels.from_torch(checkpoint.take("model.norm.weight", shape.hidden_size))
        checkpoint.check_all_read()

        angles = torch.arange(spec.max_length)[:, None] * torch.tensor(shape.rope_frequencies)
        rotations = torch.cat([angles.cos(), angles.sin()], 1) * shape.rope_scale
        self._rotations = kernels.from_torch(rotations)

        self._caches: list[LayerCache] = []
        self._captured = kernels.capture(self._run_layers)

    def allocate_cache(self, pages: int) -> None:
        self._caches = [self._kernels.new_cache(pages) for _ in self.layers]

    def forward(self, tokens: list[int], batch: Batch) -> Array:
        """Return each token's final hidden state, and store its keys and values."""
        ops = self._kernels
        embedded = self._embeddings.index_select(0, torch.tensor(tokens, device=ops.device))
        return self._captured(ops.from_torch(embedded), ops.plan(batch))

    def _run_layers(self, residual: Array, plan: Plan) -> Array:
        ops, eps, x = self._kernels, self._eps, None
        for layer, cache in zip(self.layers, self._caches, strict=True):
            qkv = ops.linear(ops.add_norm(residual, x, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms is not None:
                ops.norm_heads(qkv, layer.head_norms, eps)
            ops.rope_write(qkv, self._rotations, cache, plan)
            x = ops.linear(ops.attend(qkv, cache, plan, layer.window), layer.output)
            gate_up = ops.linear(ops.add_norm(residual, x, layer.mlp_norm, eps), layer.gate_up)
            x = ops.linear(ops.silu_mul(gate_up), layer.down)
        return ops.add_norm(residual, x, self._norm, eps)

    def logits(self, hidden: Array) -> torch.Tensor:
        return self._kernels.to_torch(self._kernels.linear(hidden, self._head))


def _load_layer(checkpoint: Checkpoint, kernels: Kernels, shape: Architecture, index: int) -> Layer:
    def take(name: str, *size: int) -> torch.Tensor:
        return checkpoint.take(f"model.layers.{index}.{name}", *size)

    def fused(module: str, inputs: int, bias: bool, **outputs: int) -> Weight:
        """One matrix for several projections of the same input."""
        names = {f"{module}.{name}_proj": size for name, size in outputs.items()}
        weight = torch.cat([take(f"{name}.weight", size, inputs) for name, size in names.items()])
        if not bias:
            return kernels.pack(weight)
        return kernels.pack(weight, torch.cat([take(f"{n}.bias", s) for n, s in names.items()]))

    hidden, mlp, head = shape.hidden_size, shape.mlp_size, shape.head_size
    queries, keys = shape.query_heads * head, shape.kv_heads * head
    head_norms = None
    if shape.head_norms:
        for_queries = take("self_attn.q_norm.weight", head).expand(shape.query_heads, -1)
        for_keys = take("self_attn.k_norm.weight", head).expand(shape.kv_heads, -1)
        head_norms = kernels.from_torch(torch.cat([for_queries, for_keys]))
    return Layer(
        attention_norm=kernels.from_torch(take("input_layernorm.weight", hidden)),
        qkv=fused("self_attn", hidden, shape.qkv_bias, q=queries, k=keys, v=keys),
        head_norms=head_norms,
        window=shape.windows[index],
        output=fused("self_attn", queries, shape.output_bias, o=hidden),
        mlp_norm=kernels.from_torch(take("post_attention_layernorm.weight", hidden)),
        gate_up=fused("mlp", hidden, shape.mlp_bias, gate=mlp, up=mlp),
        down=fused("mlp", mlp, shape.mlp_bias, down=hidden),
    )
