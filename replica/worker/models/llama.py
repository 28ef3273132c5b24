"""Llama, and with other configs Mistral, Qwen2 and Qwen3. Most families change one part of it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from replica.worker.layers.attention import Attention
from replica.worker.layers.mlp import GatedMLP
from replica.worker.layers.norm import RMSNorm
from replica.worker.layers.vocabulary import Vocabulary
from replica.worker.models.decoder import Decoder
from replica.worker.weights.loader import Loader
from warmroute_kernels.interface import Array, Plan

TokenMixer = Callable[[Array, Plan], Array]  # attention, or what stands in its place
FeedForward = Callable[[Array], Array]


class Layer(NamedTuple):
    input_norm: RMSNorm
    attention: TokenMixer
    post_attention_norm: RMSNorm
    feed_forward: FeedForward


class Llama(Decoder):
    def __init__(
        self,
        load: Loader,
        branch_scale: float = 1.0,
        logit_scale: float = 1.0,
        norm_offset: float = 0.0,
    ) -> None:
        """`branch_scale` multiplies what attention and the MLP add to the residual stream."""
        super().__init__(load, Vocabulary(load))
        self._multipliers = 1.0, branch_scale
        norm = partial(RMSNorm, load, offset=norm_offset)
        self.layers = [
            Layer(
                norm(f"model.layers.{n}.input_layernorm.weight"),
                self.attention(load, n),
                norm(f"model.layers.{n}.post_attention_layernorm.weight"),
                self.feed_forward(load, n),
            )
            for n in range(len(load.config.windows))
        ]
        self.final_norm = norm("model.norm.weight", multiplier=logit_scale)

    def attention(self, load: Loader, layer: int) -> TokenMixer:
        return Attention(load, self.cache, layer)

    def feed_forward(self, load: Loader, layer: int) -> FeedForward:
        return GatedMLP(load, f"model.layers.{layer}.mlp")

    def run_layers(self, residual: Array, plan: Plan, *more: Array) -> Array:
        """Each norm first adds the last branch's output to `residual`, in place."""
        x, multipliers = None, self._multipliers
        for layer in self.layers:
            x = layer.attention(layer.input_norm(residual, x, multipliers), plan)
            x = layer.feed_forward(layer.post_attention_norm(residual, x, multipliers))
        return self.final_norm(residual, x, multipliers)
