"""The token embedding and the LM head."""

import torch
import torch.nn.functional as F

from replica.model_config.architecture import Architecture
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.models.checkpoint import Checkpoint
from warmroute_kernels.interface import Array, Kernels

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Vocabulary:
    """Both are vocabulary-parallel: each rank holds the rows of a range of token ids."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, config: Architecture, shard: Shard
    ) -> None:
        self._kernels, self._shard, self._size = kernels, shard, config.vocab_size
        self._token_range = shard.partition(self._size)

        def load(name: str) -> torch.Tensor:
            table = checkpoint.load(name, self._size, config.hidden_size, part=(self._token_range,))
            padding = -(-self._size // shard.world_size) - len(table)
            if padding:  # all ranks' logits must be equally wide to be gathered
                table = F.pad(table, (0, 0, 0, padding))
            return table.to(kernels.device)

        # A tied checkpoint may have either of the two, or both.
        only_head = config.tied_embeddings and _HEAD in checkpoint and _EMBEDDINGS not in checkpoint
        self._embeddings = load(_HEAD if only_head else _EMBEDDINGS)
        tied = config.tied_embeddings and _HEAD not in checkpoint
        self._lm_head = kernels.pack(self._embeddings if tied else load(_HEAD))

    def embed(self, tokens: torch.Tensor) -> Array:
        if self._shard.world_size == 1:
            return self._kernels.from_torch(self._embeddings.index_select(0, tokens))
        # Each rank gives zeros for the tokens outside its range, so the sum has every token's row.
        clamped = tokens.clamp(self._token_range.start, self._token_range.stop - 1)
        rows = self._embeddings.index_select(0, clamped - self._token_range.start)
        return self._shard.all_reduce(self._kernels.from_torch(rows * (clamped == tokens)[:, None]))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        local_logits = self._kernels.linear(self._kernels.from_torch(hidden), self._lm_head)
        if self._shard.world_size == 1:
            return self._kernels.to_torch(local_logits)
        return self._shard.all_gather_columns(torch.as_tensor(local_logits), self._size).float()
