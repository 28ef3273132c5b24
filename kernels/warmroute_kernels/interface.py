"""What the model asks of a set of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

PAGE = 16  # tokens in a page of the KV cache

# Each implementation keeps these in the form that suits it, and the model only hands them back.
Array: TypeAlias = Any
Weight: TypeAlias = Any
LayerCache: TypeAlias = Any
Plan: TypeAlias = Any
Layers: TypeAlias = Callable[[Array, Plan], Array]
Pool: TypeAlias = torch.Tensor  # int32 [runs, pages, words]: a page is a slice of the second axis
Pages: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.query // self.kv


@dataclass(frozen=True)
class Batch:
    """A flat run of tokens with no padding. Each sequence's tokens have consecutive positions."""

    starts: NDArray[np.int32]  # [sequences + 1] where each sequence begins in the run
    positions: NDArray[np.int32]  # [tokens]
    slots: NDArray[np.int32]  # [tokens] page * PAGE + offset, or -1 to leave the cache as it is
    table_starts: NDArray[np.int32]  # [sequences + 1] where each one's table begins in `pages`
    pages: NDArray[np.int32]  # each sequence's page table, as far as the step may read it
    # [tokens] to add to the positions, where only the device knows how far a draft has held
    shifts: torch.Tensor | None = None


class AWQWeight(NamedTuple):
    """A matrix of (code - zero) * scale, with a zero and a scale for each group of inputs."""

    codes: torch.Tensor  # uint8 [outputs, inputs]
    zeros: torch.Tensor  # uint8 [outputs, groups]
    scales: torch.Tensor  # float16 [outputs, groups]

    @property
    def group(self) -> int:
        """A multiple of 32."""
        return self.codes.shape[1] // self.scales.shape[1]


class Draw(NamedTuple):
    """The filters apply in this order. Tokens that tie with the last one kept are kept too."""

    row: int  # of the logits
    temperature: float  # above 0
    top_k: int  # from 1 to the vocabulary's size
    top_p: float
    min_p: float
    uniform: float  # in (0, 1): the token is where the kept probabilities add up to this share


class Download(Protocol):
    def ready(self) -> bool:
        """Whether `arrays` would return at once."""

    def arrays(self) -> list[NDArray[Any]]:
        """Wait for the tensors' values, which come as float64 if there are several tensors."""


class Kernels(Protocol):
    """Activations are [tokens, width]. A row of `qkv` holds queries, keys, then values."""

    device: torch.device
    page_bytes: int  # of one page in one layer
    overlaps: bool  # whether operations return before they have run

    def new_cache(self, pages: int, layers: int = 1) -> Sequence[LayerCache]:
        """Allocate each layer's pages, in one array."""

    def as_pool(self, caches: Sequence[LayerCache]) -> Pool:
        """View that array."""

    def new_host_pool(self, shape: tuple[int, int, int]) -> Pool:
        """Allocate a pool in the host's memory that `copy_pages` can reach."""

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        """Copy in any order. No target may be listed twice."""

    def pack(self, weight: torch.Tensor | AWQWeight, bias: torch.Tensor | None = None) -> Weight:
        """Prepare an [outputs, inputs] matrix for `linear`."""

    def from_torch(self, tensor: torch.Tensor) -> Array:
        """Convert to the type of the activations."""

    def to_torch(self, array: Array) -> torch.Tensor:
        """Convert to a float32 tensor on `device`."""

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """Put an array on `device`, without waiting for it."""

    def download(self, tensors: list[torch.Tensor]) -> Download:
        """Begin to bring tensors to the host."""

    def plan(self, batch: Batch) -> Plan:
        """Do once what every layer of a step needs."""

    def capture(self, layers: Layers) -> Layers:
        """Return a faster form of a function that does nothing but call the operations below.

        Its result holds until the next call.
        """

    def linear(self, x: Array, weight: Weight) -> Array:
        """Return x @ weight.T + bias."""

    def add_norm(self, residual: Array, delta: Array | None, scale: Array, eps: float) -> Array:
        """Add any `delta` to `residual` in place, and return the sum's RMS norm times `scale`."""

    def norm_heads(self, qkv: Array, scales: Array, eps: float) -> None:
        """RMS-normalize each query and key head in place. `scales` is [query + kv, size]."""

    def rope_write(self, qkv: Array, rotations: Array, cache: LayerCache, plan: Plan) -> None:
        """Rotate queries and keys in place, and store keys and values in their slots.

        Row p of `rotations` is position p's cosines, then its sines.
        """

    def attend(self, qkv: Array, cache: LayerCache, plan: Plan, window: int) -> Array:
        """Attend causally to the cache: to the last `window` tokens, or to all if it is 0."""

    def silu_mul(self, gate_up: Array) -> Array:
        """Return silu(left half) * right half."""

    def argmax(self, rows: torch.Tensor) -> torch.Tensor:
        """Return where each row's first largest value is."""

    def edit_logits(
        self, logits: torch.Tensor, starts: NDArray[np.int32], edits: NDArray[np.float32]
    ) -> None:
        """Change single logits in place. Row r has the lines from `starts[r]` to `starts[r + 1]`.

        A line is (token, bias, penalty, offset), and a row lists a token once at most. The bias is
        added first. A positive sum is divided by the penalty, and any other is multiplied by it.
        The offset is added last.
        """

    def draw(self, logits: torch.Tensor, draws: NDArray[np.float64]) -> torch.Tensor:
        """Return a token for each line of `draws`, which is a `Draw`. It may change those rows."""
