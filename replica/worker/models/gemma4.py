"""Gemma 4. Its sizes differ in which of these they have: experts beside the MLP, an embedding for
each layer, last layers that share earlier ones' KV, and values that are the keys."""

import torch

from replica.worker.kv_cache import KVCache
from replica.worker.layers.attention import Attention
from replica.worker.layers.experts import MixtureOfExperts, load_experts, shape_of
from replica.worker.layers.mlp import ACTIVATIONS, GatedMLP
from replica.worker.layers.norm import RMSNorm
from replica.worker.layers.vocabulary import Embedding
from replica.worker.models.decoder import Decoder
from replica.worker.models.gemma import gemma_vocabulary
from replica.worker.weights.loader import Loader
from warmroute_kernels.interface import Array, Plan


class Gemma4(Decoder):
    def __init__(self, load: Loader) -> None:
        super().__init__(load, gemma_vocabulary(load))
        self.layers = [_Layer(load, self.cache, n) for n in range(len(load.config.windows))]
        self.final_norm = RMSNorm(load, "model.norm.weight")
        self.layer_embeddings = None if load.config.takes_embeddings else _LayerEmbeddings(load)

    def layer_inputs(self, embeddings: Array, tokens: torch.Tensor) -> tuple[Array, ...]:
        if self.layer_embeddings:
            return embeddings, self.layer_embeddings(embeddings, tokens)
        return (embeddings,)

    def run_layers(self, residual: Array, plan: Plan, *more: Array) -> Array:
        x, scalar = None, 1.0  # a layer's scalar multiplies all of the residual stream after it
        for layer in self.layers:
            x = layer.input_norm(residual, x, (scalar, scalar))
            x = layer.post_attention_norm(layer.attention(x, plan))
            x = layer.mlp(layer.pre_mlp_norm(residual, x))
            x = (
                layer.experts(residual, x, layer.post_mlp_norm)
                if layer.experts
                else layer.post_mlp_norm(x)
            )
            if layer.embedding_gate:
                x = layer.embedding_gate(residual, x, *more)
            scalar = layer.scalar
        return self.final_norm(residual, x, (scalar, scalar))


class _Layer:
    def __init__(self, load: Loader, cache: KVCache, layer: int) -> None:
        config, options, name = load.config, load.config.options, f"model.layers.{layer}"
        values_are_keys = options["attention_k_eq_v"] and not config.windows[layer]
        is_wide = options["use_double_wide_mlp"] and layer >= config.num_kv_layers
        self.input_norm = RMSNorm(load, f"{name}.input_layernorm.weight")
        self.attention = Attention(
            load, cache, layer, scale=1.0, norms_values=True, values_are_keys=values_are_keys
        )
        self.post_attention_norm = RMSNorm(load, f"{name}.post_attention_layernorm.weight")
        self.pre_mlp_norm = RMSNorm(load, f"{name}.pre_feedforward_layernorm.weight")
        self.mlp = GatedMLP(load, f"{name}.mlp", config.mlp_size * (2 if is_wide else 1))
        self.experts = _Experts(load, name) if config.experts else None
        self.post_mlp_norm = RMSNorm(load, f"{name}.post_feedforward_layernorm.weight")
        self.embedding_gate = None if config.takes_embeddings else _EmbeddingGate(load, layer)
        scalar = load.checkpoint.load(f"{name}.layer_scalar", 1)
        self.scalar = 1.0 if load.checkpoint.is_dummy else scalar.item()


class _Experts:
    def __init__(self, load: Loader, name: str) -> None:
        scales = load.checkpoint.load(f"{name}.router.per_expert_scale", shape_of(load).count)
        experts = load_experts(load, f"{name}.experts")._replace(
            scales=load.kernels.constant(scales)
        )
        self._mixture = MixtureOfExperts(load, f"{name}.router.proj", experts)
        multiplier = load.config.hidden_size**-0.5
        self._router_norm = RMSNorm(load, f"{name}.router.scale", multiplier=multiplier)
        self._mlp_norm = RMSNorm(load, f"{name}.post_feedforward_layernorm_1.weight")
        self._pre_norm = RMSNorm(load, f"{name}.pre_feedforward_layernorm_2.weight")
        self._post_norm = RMSNorm(load, f"{name}.post_feedforward_layernorm_2.weight")

    def __call__(self, residual: Array, mlp_output: Array, sum_norm: RMSNorm) -> Array:
        x = self._mixture(self._pre_norm(residual), router_input=self._router_norm(residual))
        return sum_norm(self._mlp_norm(mlp_output), self._post_norm(x))


class _LayerEmbeddings:
    """Gives [tokens, layers * size]: a token's row of a table, plus its input's projection."""

    def __init__(self, load: Loader) -> None:
        config, options = load.config, load.config.options
        self._size = size = options["hidden_size_per_layer_input"]
        shape = options["vocab_size_per_layer_input"], len(config.windows) * size
        self._table = Embedding(load, "model.embed_tokens_per_layer.weight", shape, size**0.5)
        name = "model.per_layer_model_projection"
        self._projection = load.replicated(name, shape[1], config.hidden_size)
        self._projection_scale = config.hidden_size**-0.5
        self._norm = RMSNorm(load, "model.per_layer_projection_norm.weight", size)

    def __call__(self, embeddings: Array, tokens: torch.Tensor) -> Array:
        projected = self._projection(embeddings) * self._projection_scale
        normed = self._norm(projected.reshape(-1, self._size)).reshape(len(tokens), -1)
        return (normed + self._table(tokens)) * 2**-0.5


class _EmbeddingGate:
    """A layer's third branch: its own embedding, gated by the residual stream."""

    def __init__(self, load: Loader, layer: int) -> None:
        config, name, self._kernels = load.config, f"model.layers.{layer}", load.kernels
        size = config.options["hidden_size_per_layer_input"]
        self._columns = slice(layer * size, (layer + 1) * size)
        self._activation = ACTIVATIONS[config.activation]
        self._gate = load.replicated(f"{name}.per_layer_input_gate", size, config.hidden_size)
        self._projection = load.replicated(f"{name}.per_layer_projection", config.hidden_size, size)
        self._norm = RMSNorm(load, f"{name}.post_per_layer_input_norm.weight")

    def __call__(self, residual: Array, delta: Array, embeddings: Array) -> Array:
        self._norm(residual, delta)  # only for its addition: the gate takes the plain sum
        gates = self._gate(residual)
        x = self._kernels.act_mul(gates, self._activation, up=embeddings[:, self._columns])
        return self._norm(self._projection(x))
