"""What every family has around its layers: embeddings, the KV cache, a graph and the LM head."""

from abc import ABC, abstractmethod

import torch

from replica.worker.inputs import ModelInputs
from replica.worker.kv_cache import KVCache
from replica.worker.layers.vocabulary import Vocabulary
from replica.worker.weights.loader import Loader
from warmroute_kernels.interface import Array, Layers, Plan, Pool


class Decoder(ABC):
    def __init__(self, load: Loader, vocabulary: Vocabulary) -> None:
        self.kernels, self.cache = load.kernels, KVCache(load.spec, load.kernels)
        self._vocabulary = vocabulary
        self.linears = load.linears  # which fills as the layers load
        # A CPU cannot capture gloo's calls.
        self._captures = load.shard.world_size == 1 or load.kernels.is_async
        self._layers: Layers = self.run_layers

    @abstractmethod
    def run_layers(self, residual: Array, plan: Plan, *more: Array) -> Array:
        """From embeddings to final hidden states. It may only call the kernels' operations."""

    def layer_inputs(self, embeddings: Array, tokens: torch.Tensor) -> tuple[Array, ...]:
        """The arrays that `run_layers` takes. This runs outside the graph."""
        return (embeddings,)

    def allocate_cache(self, num_pages: int) -> Pool:
        """Replace the KV cache, and the captured graphs, which refer to it."""
        pool = self.cache.allocate(num_pages)
        if self._captures:
            self._layers = self.kernels.capture(self.run_layers)
        return pool

    def forward(self, inputs: ModelInputs, plan: Plan) -> torch.Tensor:
        """Return each token's final hidden state, and store its keys and values."""
        embeddings = self._vocabulary.embed(inputs.tokens)
        inputs.merge_prompt_embeds(torch.as_tensor(embeddings))
        residual, *more = self.layer_inputs(embeddings, inputs.tokens)
        return torch.as_tensor(self._layers(residual, plan, *more))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._vocabulary.logits(hidden)
