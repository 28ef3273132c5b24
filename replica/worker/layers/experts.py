"""A mixture of experts. Ranks split each expert's width, so their loads are equal in any step."""

from dataclasses import replace

from replica.errors import SetupError
from replica.model_config.architecture import ExpertsShape
from replica.worker.layers.mlp import ACTIVATIONS, GatedMLP
from replica.worker.quantization.stored import Part, StoredMatrix
from replica.worker.weights.fusion import fuse, make_alike
from replica.worker.weights.loader import ALL, Loader
from warmroute_kernels.interface import Array, Experts, Weight
from warmroute_kernels.weights import Matrix, QuantizedWeight


class MixtureOfExperts:
    def __init__(
        self, load: Loader, router: str, experts: Experts, router_bias: bool = False
    ) -> None:
        self._kernels, self._shard, self._experts = load.kernels, load.shard, experts
        self._router = load.small([(router, shape_of(load).count, ALL)], router_bias)

    def __call__(self, x: Array, router_input: Array | None = None) -> Array:
        return self._shard.all_reduce(self.partial_sum(x, router_input))

    def partial_sum(self, x: Array, router_input: Array | None = None) -> Array:
        """This rank's term of the output."""
        router_logits = self._router(x if router_input is None else router_input)
        return self._kernels.mixture(x, router_logits, self._experts)


class WithSharedExpert:
    """A mixture, plus an expert that every token uses, weighted by a sigmoid gate."""

    def __init__(self, load: Loader, name: str, routed: MixtureOfExperts) -> None:
        self._kernels, self._shard, self._routed = load.kernels, load.shard, routed
        self._shared = GatedMLP(load, name, load.config.shared_expert_size)
        self._gate = load.small([(f"{name}_gate", 1, ALL)])

    def __call__(self, x: Array) -> Array:
        ops, out = self._kernels, self._shared.partial_sum(x)
        ops.gate(out, self._gate(x), addend=self._routed.partial_sum(x))
        return self._shard.all_reduce(out)


def shape_of(load: Loader) -> ExpertsShape:
    assert load.config.experts
    return load.config.experts


def load_experts(
    load: Loader,
    name: str,
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    stacked: tuple[str, str] | None = None,
) -> Experts:
    """From a module for each expert under `name`, or from two tensors with all experts `stacked`.

    transformers' own names for those are tried too.
    """
    shape, hidden = shape_of(load), load.config.hidden_size
    size, part = shape.mlp_size, load.mlp_part(shape.mlp_size)
    if not (stacked and _is_stored(load, stacked[0])):
        stacked = f"{name}.gate_up_proj", f"{name}.down_proj"
    is_stacked = _is_stored(load, stacked[0])

    def each(projection: str, matrix: tuple[int, int], own: Part) -> list[Matrix]:
        return [load.matrix(f"{name}.{n}.{projection}", matrix, own) for n in range(shape.count)]

    def gate_ups() -> list[Matrix]:
        if is_stacked:
            halves = part, slice(size + part.start, size + part.stop)
            pairs = [_unstack(load, stacked[0], (2 * size, hidden), (h, ALL)) for h in halves]
        else:
            pairs = [each(half, (size, hidden), (part, ALL)) for half in projections[:2]]
        return [fuse(pair, name, load.checkpoint.dtype) for pair in zip(*pairs, strict=True)]

    def downs() -> list[Matrix]:
        if is_stacked:
            return _unstack(load, stacked[1], (hidden, size), (ALL, part))
        return each(projections[2], (hidden, size), (ALL, part))

    return Experts(
        gate_up=_pack(load, name, gate_ups()),
        down=_pack(load, name, downs()),
        top_k=shape.top_k,
        activation=ACTIVATIONS[load.config.activation],
    )


def _is_stored(load: Loader, stacked: str) -> bool:
    name, endings = stacked.removesuffix(".weight"), ("", "_packed", ".weight", ".weight_packed")
    return any(name + ending in load.checkpoint for ending in endings)


def _unstack(load: Loader, name: str, shape: tuple[int, int], part: Part) -> list[Matrix]:
    """Load `part` of each of [experts, outputs, inputs]."""
    count = shape_of(load).count
    stored = StoredMatrix(load.checkpoint, name.removesuffix(".weight"), shape, count)
    weights = [load.quantized(replace(stored, expert=n), part) for n in range(count)]
    if all(weights):
        return [*filter(None, weights)]
    return [*load.checkpoint.load(stored.full_name("weight"), count, *shape, part=(ALL, *part))]


def _pack(load: Loader, name: str, matrices: list[Matrix]) -> Weight:
    if any(isinstance(m, QuantizedWeight) and m.input_order is not None for m in matrices):
        raise SetupError(f"{name} has activation order, which is not supported in experts")
    return load.kernels.pack_experts(make_alike(matrices, name, load.checkpoint.dtype))
