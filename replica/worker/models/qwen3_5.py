"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the others."""

from replica.worker.layers.attention import Attention
from replica.worker.layers.delta_net import GatedDeltaNet
from replica.worker.layers.experts import MixtureOfExperts, WithSharedExpert, load_experts
from replica.worker.models.llama import FeedForward, Llama, TokenMixer
from replica.worker.models.qwen3_moe import Qwen3Moe
from replica.worker.weights.loader import Loader


class Qwen35(Llama):
    interleaved = False  # how Gated DeltaNet's projections are stored

    def __init__(self, load: Loader) -> None:
        load.checkpoint.skip("mtp.", "model.visual.")  # multi-token prediction, and vision
        # Norms' tensors are centred on zero, but dummy ones are ones.
        self._norm_offset = 0.0 if load.checkpoint.is_dummy else 1.0
        super().__init__(load, norm_offset=self._norm_offset)

    def attention(self, load: Loader, layer: int) -> TokenMixer:
        if layer in load.config.linear_layers:
            return GatedDeltaNet(load, self.cache, layer, self.interleaved)
        return Attention(load, self.cache, layer, norm_offset=self._norm_offset)


class Qwen35Moe(Qwen35):
    def feed_forward(self, load: Loader, layer: int) -> FeedForward:
        name = f"model.layers.{layer}.mlp"
        routed = MixtureOfExperts(load, f"{name}.gate", load_experts(load, f"{name}.experts"))
        return WithSharedExpert(load, f"{name}.shared_expert", routed)


class Qwen3Next(Qwen35, Qwen3Moe):
    """Its config chooses the layers that have experts, and their shares, as Qwen3's does."""

    interleaved = True

    def feed_forward(self, load: Loader, layer: int) -> FeedForward:
        mlp = super().feed_forward(load, layer)
        if isinstance(mlp, MixtureOfExperts):
            return WithSharedExpert(load, f"model.layers.{layer}.mlp.shared_expert", mlp)
        return mlp
