"""The two ends of a model: from tokens to vectors, and from vectors to logits."""

import torch
import torch.nn.functional as F

from replica.model_config.architecture import Architecture
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.models.checkpoint import Checkpoint
from warmroute_kernels.interface import Array, Kernels

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Vocabulary:
    """Each rank holds a run of the tokens."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, shape: Architecture, shard: Shard
    ) -> None:
        self._kernels, self._shard, self._size = kernels, shard, shape.vocab_size
        self._own = shard.part(self._size)

        def take(name: str) -> torch.Tensor:
            table = checkpoint.take(name, self._size, shape.hidden_size, part=(self._own,))
            missing = -(-self._size // shard.ranks) - len(table)
            return (F.pad(table, (0, 0, 0, missing)) if missing else table).to(kernels.device)

        # A tied checkpoint may have either of the two, or both.
        only_head = shape.tied_embeddings and _HEAD in checkpoint and _EMBEDDINGS not in checkpoint
        self._embeddings = take(_HEAD if only_head else _EMBEDDINGS)
        tied = shape.tied_embeddings and _HEAD not in checkpoint
        self._head = kernels.pack(self._embeddings if tied else take(_HEAD))

    def embed(self, tokens: torch.Tensor) -> Array:
        if self._shard.ranks == 1:
            return self._kernels.from_torch(self._embeddings.index_select(0, tokens))
        near = tokens.clamp(self._own.start, self._own.stop - 1)
        rows = self._embeddings.index_select(0, near - self._own.start)
        return self._shard.sum(self._kernels.from_torch(rows * (near == tokens)[:, None]))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        own = self._kernels.linear(self._kernels.from_torch(hidden), self._head)
        if self._shard.ranks == 1:
            return self._kernels.to_torch(own)
        return self._shard.gather(torch.as_tensor(own), self._size).float()
