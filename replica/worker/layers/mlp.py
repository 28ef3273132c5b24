"""The gated MLP. Ranks split its width."""

from replica.worker.weights.loader import Loader
from warmroute_kernels.interface import GELU_TANH, SILU, Array

ACTIVATIONS = {"silu": SILU, "gelu_tanh": GELU_TANH}


class GatedMLP:
    def __init__(self, load: Loader, name: str, size: int = 0) -> None:
        config = load.config
        self._kernels, self._shard = load.kernels, load.shard
        self._activation = ACTIVATIONS[config.activation]
        width = (size := size or config.mlp_size), load.mlp_part(size)
        projections = [(f"{name}.gate_proj", *width), (f"{name}.up_proj", *width)]
        self._gate_up_proj = load.column_parallel(projections, config.mlp_bias)
        self._down_proj = load.row_parallel(f"{name}.down_proj", *width, config.mlp_bias)

    def __call__(self, x: Array) -> Array:
        return self._shard.all_reduce(self.partial_sum(x))

    def partial_sum(self, x: Array) -> Array:
        """This rank's term of the output."""
        return self._down_proj(self._kernels.act_mul(self._gate_up_proj(x), self._activation))
