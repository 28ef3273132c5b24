"""The forward pass of the dense decoders: Llama, Mistral, Qwen2 and Qwen3."""

import torch

from replica.model_config.spec import ModelSpec
from replica.worker.inputs import ModelInputs
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.models.loader import load_weights
from warmroute_kernels.interface import Array, Kernels, LayerCache, Layers, Plan, Pool


class Decoder:
    def __init__(self, spec: ModelSpec, kernels: Kernels, shard: Shard) -> None:
        self._kernels, self._shard = kernels, shard
        self._norm_eps = spec.architecture.norm_eps
        self._weights = load_weights(spec, kernels, shard)
        self._cos_sin_cache = kernels.from_torch(_rope_cos_sin(spec))
        self.caches: list[LayerCache] = []
        self._captured_layers: Layers = self._run_layers

    def allocate_cache(self, num_pages: int) -> Pool:
        """Replace the KV cache, and the captured graphs, which refer to it."""
        caches = self._kernels.new_cache(num_pages, len(self._weights.layers))
        self.caches = list(caches)
        if (
            self._shard.world_size == 1 or self._kernels.is_async
        ):  # a CPU cannot capture gloo's calls
            self._captured_layers = self._kernels.capture(self._run_layers)
        return self._kernels.as_pool(caches)

    def forward(self, inputs: ModelInputs, plan: Plan) -> torch.Tensor:
        """Return each token's final hidden state, and store its keys and values."""
        embeddings = self._weights.vocabulary.embed(inputs.tokens)
        inputs.merge_prompt_embeds(torch.as_tensor(embeddings))
        return torch.as_tensor(self._captured_layers(embeddings, plan))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._weights.vocabulary.logits(hidden)

    def _run_layers(self, residual: Array, plan: Plan) -> Array:
        """Each `add_norm` adds the last block's output to `residual` in place, then normalizes."""
        ops, eps, all_reduce = self._kernels, self._norm_eps, self._shard.all_reduce
        x = None
        for layer, cache in zip(self._weights.layers, self.caches, strict=True):
            # Self-attention
            x = ops.add_norm(residual, x, layer.input_norm, eps)
            qkv = ops.linear(x, layer.qkv_proj)
            if layer.qk_norm is not None:
                ops.norm_heads(qkv, layer.qk_norm, eps)
            ops.rope_write(qkv, self._cos_sin_cache, cache, plan)
            x = ops.attend(qkv, cache, plan, layer.sliding_window)
            x = all_reduce(ops.linear(x, layer.o_proj))

            # SwiGLU MLP
            x = ops.add_norm(residual, x, layer.post_attention_norm, eps)
            gate_up = ops.linear(x, layer.gate_up_proj)
            x = all_reduce(ops.linear(ops.silu_mul(gate_up), layer.down_proj))
        return ops.add_norm(residual, x, self._weights.final_norm, eps)


def _rope_cos_sin(spec: ModelSpec) -> torch.Tensor:
    """A row for each position: its cosines, then its sines."""
    config = spec.architecture
    if config.rope_frequencies:
        frequencies = torch.tensor(config.rope_frequencies)
    else:
        exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
        frequencies = 1 / config.rope_theta**exponents
    angles = torch.arange(spec.max_length)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1) * config.rope_scale
