"""The interface between the model and a kernel backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from warmroute_kernels.lora import LoraConfig, LoraFactors
from warmroute_kernels.state_layout import LayerState
from warmroute_kernels.weights import Matrix

PAGE_SIZE = 16  # tokens in a page of the KV cache

# Opaque to the model: each backend picks its own types, and the model only passes them back.
Array: TypeAlias = Any
Weight: TypeAlias = Any
LayerCache: TypeAlias = Any
Plan: TypeAlias = Any
Layers: TypeAlias = Callable[..., Array]  # of the hidden states, the plan, and any further arrays
# A page pool as raw int32 [planes, pages, words]. Page p is `pool[:, p]`. A plane is a layer, or on
# a CPU one KV head of a layer. A pool that several KV groups share has one plane.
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


class PageTables(NamedTuple):
    """A batch's page tables for several KV groups, which all keep the same tokens.

    A KV group is a set of layers with one page table. Group 0 keeps every token, and the others
    only a sliding window.
    """

    first_pages: NDArray[np.int32]  # [sequences] leading pages that each table leaves out
    table_starts: NDArray[np.int32]  # [sequences + 1]
    pages: NDArray[np.int32]  # a row of page tables for each group


class StateTables(NamedTuple):
    """The pages of a batch's recurrent states: see `state_layout.py`.

    A sequence's own state is read and then updated. At position 0 it counts as zeros, whatever its
    pages hold. A snapshot is one more copy to write, of a sequence's state after one of its tokens.
    """

    pages: NDArray[np.int32]  # [sequences, pages of a state]
    snapshot_tokens: NDArray[np.int32]  # [snapshots] indices among the batch's tokens, ascending
    snapshot_pages: NDArray[np.int32]  # [snapshots, pages of a state]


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
    window_tables: PageTables | None = None  # for the KV groups from 1 on
    state_tables: StateTables | None = None  # never with `position_offsets`


class Activation(NamedTuple):
    """A gated unit: g * sigmoid(linear * g + cubic * g**3) * (u + up_offset).

    First the gate g is clamped from above to `limit`, and u from both sides.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


SILU = Activation()
GELU_TANH = Activation(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class Experts(NamedTuple):
    """A mixture's gated MLPs, and how a token chooses among them."""

    gate_up: Weight  # from `pack_experts`. An expert's outputs are its gates, then the rest.
    down: Weight
    top_k: int
    renormalize: bool = True  # the softmax is over the chosen experts, and not over all
    activation: Activation = SILU
    scales: Array | None = None  # a `constant` for each expert, that multiplies its share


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


class AdapterSlots(Protocol):
    """Room for some LoRA adapters on the device, and each token's choice among them."""

    def pack(self, layers: Sequence[Sequence[LoraFactors | None]]) -> Any:
        """Prepare an adapter in host memory, from each part of each layer. Any thread may."""

    def load(self, slot: int, adapter: Any) -> None:
        """Start copying a result of `pack`. Steps that were launched earlier see the old one."""

    def assign(self, token_slots: NDArray[np.integer]) -> None:
        """Give each token of the next step its slot, or a negative number for none."""


class Kernels(Protocol):
    """A kernel backend.

    Activations are [tokens, width]. A row of `qkv` holds queries, keys, then values.
    """

    device: torch.device
    page_bytes: int  # of one page in one layer of KV group 0
    window_page_bytes: int  # and of any other group, whose heads may differ
    is_async: bool  # True if operations are asynchronous: they return before they have run

    def new_cache(self, pages: int, layers: int = 1) -> Sequence[LayerCache]:
        """Allocate the KV cache as one array, indexed by layer."""

    def as_pool(self, caches: Sequence[LayerCache]) -> Pool:
        """View the result of `new_cache` as a pool, for `copy_pages`."""

    def new_shared_pool(self, pages: int, page_bytes: int) -> Pool:
        """Allocate a pool of one plane. Each page may hold the layers of any KV group."""

    def layer_cache(self, pool: Pool, offset: int, kv_group: int) -> LayerCache:
        """The cache of a layer that lies `offset` bytes into each page of a shared pool."""

    def new_host_pool(self, shape: tuple[int, int, int]) -> Pool:
        """Allocate a pool in host memory that `copy_pages` can read and write."""

    def copy_pages(self, source: Pool, sources: Pages, target: Pool, targets: Pages) -> None:
        """Copy page `sources[i]` to page `targets[i]`, in any order. Targets must be distinct.

        Only a backend that is not `is_async` takes pools that are not contiguous.
        """

    def pack(self, weight: Matrix, bias: torch.Tensor | None = None) -> Weight:
        """Prepare a matrix for `linear`."""

    def pack_experts(self, weights: Sequence[Matrix], biases: torch.Tensor | None = None) -> Weight:
        """Prepare a matrix for each expert, all of one shape and kind, and a row of biases each."""

    def new_adapter_slots(self, config: LoraConfig) -> AdapterSlots:
        """Allocate the slots for `add_lora`."""

    def from_torch(self, tensor: torch.Tensor) -> Array:
        """Convert to the backend's activation type."""

    def constant(self, tensor: torch.Tensor) -> Array:
        """Convert a small parameter, which stays in float32."""

    def to_torch(self, array: Array, softcap: float = 0.0) -> torch.Tensor:
        """Convert to a float32 tensor on `device`. A `softcap` c gives c * tanh(x / c)."""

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

    def add_lora(self, out: Array, x: Array, slots: Any, layer: int) -> None:
        """Add to each row of `out`, in place, what its token's adapter makes of that row of `x`.

        `slots` is from `new_adapter_slots`. The row of a token with no adapter keeps its bits.
        """

    def mixture(self, x: Array, router_logits: Array, experts: Experts) -> Array:
        """Return the sum of each token's `top_k` experts, weighted by a softmax of their logits.

        Of equal logits the first wins. A token whose logits are not finite may take any experts.
        """

    def add_norm(
        self,
        residual: Array,
        delta: Array | None,
        scale: Array,
        eps: float,
        multipliers: tuple[float, float] = (1.0, 1.0),
    ) -> Array:
        """Add any `delta` to `residual` in place, and return the sum's RMS norm times `scale`.

        The `multipliers` weigh the residual and the delta in that sum.
        """

    def norm_heads(self, qkv: Array, scales: Array, eps: float) -> None:
        """RMS-normalize the leading heads in place. `scales` has a row for each."""

    def rope_write(
        self,
        qkv: Array,
        rotations: Array,
        cache: LayerCache | None,
        plan: Plan,
        kv_group: int = 0,
        query_scales: Array | None = None,
    ) -> None:
        """Rotate queries and keys in place, and store keys and values in their slots.

        Row p of `rotations` is position p's cosines, then its sines, and `query_scales[p]`
        multiplies its queries. A row that is narrower than a head rotates only the head's leading
        part. With no `cache`, `qkv` holds only queries.
        """

    def attend(
        self,
        qkv: Array,
        cache: LayerCache,
        plan: Plan,
        window: int,
        kv_group: int = 0,
        scale: float = 0.0,
        softcap: float = 0.0,
        sinks: Array | None = None,
    ) -> Array:
        """Causal paged attention over the last `window` tokens, or over all if it is 0.

        It reads only the queries of `qkv`. Scores are multiplied by `scale`, by default
        1 / sqrt(head size), and then soft-capped. A head's sink is one more score, with no value.
        """

    def act_mul(
        self, gate_up: Array, activation: Activation = SILU, up: Array | None = None
    ) -> Array:
        """The gated unit of the left and right halves.

        Or `gate_up` holds only the gates, and `up` is a slice of another array's columns.
        """

    def short_conv(self, x: Array, weight: Array, state: LayerState, plan: Plan) -> Array:
        """Return the SiLU of a causal depthwise convolution of the leading columns of `x`.

        `weight` is a `constant` of [width, channels], whose last row is for the token itself.
        """

    def delta_rule(
        self, qkv: Array, gates: Array, decay: Array, state: LayerState, plan: Plan
    ) -> Array:
        """The gated delta rule. Return each value head's output, as [tokens, heads * value size].

        A row of `gates` is each value head's b, then each one's a. `decay` is a `constant` with two
        rows: the heads' rates and their biases. q and k are divided by sqrt(their sum of squares
        + 1e-6), and q by sqrt(key size) too. Then each token does this to a head's matrix S:

            S *= exp(-rate * softplus(a + bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            output = q @ S
        """

    def gate(self, x: Array, gates: Array, silu: bool = False, addend: Array | None = None) -> None:
        """Multiply `x` in place by the sigmoid of `gates`, or by their SiLU. Then add any `addend`.

        `gates` may be a slice of another array's columns. It has as many as `x`, or one.
        """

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
