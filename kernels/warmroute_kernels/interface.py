"""The interface between the model and a kernel backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

PAGE_SIZE = 16  # tokens in a page of the KV cache

# Opaque to the model: each backend picks its own types, and the model only passes them back.
Array: TypeAlias = Any
Weight: TypeAlias = Any
LayerCache: TypeAlias = Any
Plan: TypeAlias = Any
Layers: TypeAlias = Callable[[Array, Plan], Array]
# A page pool as raw int32 [planes, pages, words]. Page p is `pool[:, p]`. A plane is a layer, or on
# a CPU one KV head of a layer.
Pool: TypeAlias = torch.Tensor
Pages: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Heads:
    """The number of query heads, the number of KV heads, and the head dimension."""

    query: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.query // self.kv


@dataclass(frozen=True)
class Batch:
    """One step's tokens, flattened with no padding. A sequence's positions are consecutive."""

    starts: NDArray[np.int32]  # [sequences + 1] offset of each sequence's first token
    positions: NDArray[np.int32]  # [tokens]
    # [tokens] page * PAGE_SIZE + offset, or -1 to skip the KV write
    slot_mapping: NDArray[np.int32]
    table_starts: NDArray[np.int32]  # [sequences + 1] offset of each page table in `pages`
    pages: NDArray[np.int32]  # the page tables, each cut to what this step may read
    # [tokens] added to `positions` on the device, when the host does not yet know how many draft
    # tokens were accepted
    position_offsets: torch.Tensor | None = None


class AWQWeight(NamedTuple):
    """A 4-bit weight matrix, (code - zero) * scale, with a zero and a scale per input group."""

    codes: torch.Tensor  # uint8 [outputs, inputs]
    zeros: torch.Tensor  # uint8 [outputs, groups]
    scales: torch.Tensor  # float16 [outputs, groups]

    @property
    def group(self) -> int:
        """The quantization group size, a multiple of 32."""
        return self.codes.shape[1] // self.scales.shape[1]


class SamplingRow(NamedTuple):
    """Sampling parameters for one row of logits.

    The filters apply in field order. Tokens that tie with the last one kept are kept too.
    """

    row: int  # of the logits
    temperature: float  # above 0
    top_k: int  # from 1 to the vocabulary's size
    top_p: float
    min_p: float
    uniform: float  # in (0, 1): picks the token by inverse CDF over the kept probabilities


class Download(Protocol):
    """A device-to-host copy, which may still be running."""

    def ready(self) -> bool:
        """True once `arrays` would not block."""

    def arrays(self) -> list[NDArray[Any]]:
        """Wait for the copy and return the values. Several tensors may all come as float64."""


class Kernels(Protocol):
    """A kernel backend.

    Activations are [tokens, width]. A row of `qkv` holds queries, keys, then values.
    """

    device: torch.device
    page_bytes: int  # of one page in one layer
    is_async: bool  # True if operations are asynchronous: they return before they have run

    def new_cache(self, pages: int, layers: int = 1) -> Sequence[LayerCache]:
        """Allocate the KV cache as one array, indexed by layer."""

    def as_pool(self, caches: Sequence[LayerCache]) -> Pool:
        """View the result of `new_cache` as a pool, for `copy_pages`."""

    def new_host_pool(self, shape: tuple[int, int, int]) -> Pool:
        """Allocate a pool in host memory that `copy_pages` can read and write."""

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        """Copy page `sources[i]` to page `targets[i]`, in any order. Targets must be distinct.

        Only a backend that is not `is_async` takes pools that are not contiguous.
        """

    def pack(self, weight: torch.Tensor | AWQWeight, bias: torch.Tensor | None = None) -> Weight:
        """Prepare an [outputs, inputs] matrix for `linear`."""

    def from_torch(self, tensor: torch.Tensor) -> Array:
        """Convert to the backend's activation type."""

    def to_torch(self, array: Array) -> torch.Tensor:
        """Convert to a float32 tensor on `device`."""

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """Start copying an array to `device`, without blocking."""

    def download(self, tensors: list[torch.Tensor]) -> Download:
        """Start copying tensors to the host."""

    def plan(self, batch: Batch) -> Plan:
        """Build the step's attention metadata, once for all layers."""

    def capture(self, layers: Layers) -> Layers:
        """Capture `layers` as a graph, and return a function that replays it.

        `layers` may only call the operations below. A replay's output is valid until the next one.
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
        """Causal paged attention over the last `window` tokens, or over all if it is 0."""

    def silu_mul(self, gate_up: Array) -> Array:
        """Return silu(left half) * right half."""

    def argmax(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the index of each row's maximum. Ties go to the first."""

    def edit_logits(
        self, logits: torch.Tensor, starts: NDArray[np.int32], edits: NDArray[np.float32]
    ) -> None:
        """Apply biases and penalties in place. Row r gets `edits[starts[r] : starts[r + 1]]`.

        An edit is (token, bias, penalty, offset), and a row edits a token at most once. The bias is
        added first. A positive sum is divided by the penalty, and any other is multiplied by it.
        The offset is added last.
        """

    def draw(self, logits: torch.Tensor, draws: NDArray[np.float64]) -> torch.Tensor:
        """Sample one token for each row of `draws`, which holds the fields of a `SamplingRow`.

        The sampled rows of `logits` may be overwritten.
        """
