"""A model's shape, in the same terms for every family."""

from dataclasses import dataclass, field
from typing import Any

from replica.errors import SetupError
from replica.model_config.quantization.schemes import Quantization
from replica.model_config.rope import Rope


@dataclass(frozen=True)
class AttentionShape:
    kv_heads: int
    head_size: int
    rope: Rope


@dataclass(frozen=True)
class ExpertsShape:
    count: int
    top_k: int
    mlp_size: int  # of each


@dataclass(frozen=True)
class LinearAttentionShape:
    """Of a hybrid model's Gated DeltaNet layers, which keep a recurrent state in place of KV."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys, then values."""
        return 2 * self.key_width + self.value_width

    def multiply_adds(self, hidden_size: int) -> int:
        """For a token in a layer: the projections, and the delta rule's three products."""
        projected = self.channels + 2 * self.value_width + 2 * self.value_heads
        return hidden_size * projected + 3 * self.key_size * self.value_width


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # each layer's sliding window; 0 is full attention
    max_positions: int
    max_positions_reason: str = ""  # why, if config.json promises more or gives no length
    # The model_type, if transformers' code runs it. Fields from `model_type` on are then unused.
    transformers_backend: str = ""
    narrow_inputs: int = 0  # the embedding size, where it differs from `hidden_size`
    model_type: str = ""  # of the language model
    is_multimodal: bool = False
    norm_eps: float = 0.0
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # QK norm
    gated_attention: bool = False  # q_proj also gives a sigmoid gate for attention's output
    activation: str = "silu"
    rope: Rope = field(default_factory=Rope)
    local_attention: AttentionShape | None = None  # of the layers with a window, if theirs differs
    shared_kv_layers: int = 0  # the last layers, which read the keys and values of earlier ones
    linear_attention: LinearAttentionShape | None = None  # its layers have a window of 0
    experts: ExpertsShape | None = None
    quantization: Quantization | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for the family's own file

    @property
    def embedding_size(self) -> int:
        return self.narrow_inputs or self.hidden_size

    @property
    def takes_embeddings(self) -> bool:
        """False if the layers look up embeddings of their own, for which they need token ids."""
        return not self.options.get("hidden_size_per_layer_input")

    @property
    def num_kv_layers(self) -> int:
        return len(self.windows) - self.shared_kv_layers

    @property
    def linear_layers(self) -> tuple[int, ...]:
        return self.linear_attention.layers if self.linear_attention else ()

    @property
    def shared_expert_size(self) -> int:
        """The width of the expert that every token uses, or 0 if there is none."""
        return int(self.options.get("shared_expert_intermediate_size", 0) if self.experts else 0)

    @property
    def active_mlp_size(self) -> int:
        """The MLP width that a token uses in a layer. Gemma 4 has an MLP beside its experts."""
        if not self.experts:
            return self.mlp_size
        beside = self.mlp_size if self.model_type == "gemma4_text" else self.shared_expert_size
        return self.experts.top_k * self.experts.mlp_size + beside

    @property
    def attention_crossover(self) -> float:
        """The context length at which attention costs a token as many FLOPs as the matmuls do.

        Beside layers with full attention, those with a window add little to a long context's cost.
        """
        queries, keys = self.query_heads * self.head_size, self.kv_heads * self.head_size
        projections = self.hidden_size * ((3 if self.gated_attention else 2) * queries + 2 * keys)
        matmuls: float = projections + 3 * self.hidden_size * self.active_mlp_size
        full_share = self.windows.count(0) / len(self.windows) or 1
        if linear := self.linear_attention:
            linear_share = len(linear.layers) / len(self.windows)
            matmuls += linear_share * (linear.multiply_adds(self.hidden_size) - projections)
            full_share -= linear_share
        return matmuls / (2 * queries * full_share)

    def attention_shape(self, layer: int) -> AttentionShape:
        local = self.local_attention if self.windows[layer] else None
        return local or AttentionShape(self.kv_heads, self.head_size, self.rope)

    def kv_source(self, layer: int) -> int:
        """The layer whose KV it reads: itself, or the last of its type that has any."""
        candidates = range(min(layer + 1, self.num_kv_layers))
        return max(n for n in candidates if self.windows[n] == self.windows[layer])

    def check_ranks(self, ranks: int) -> None:
        """Check a tensor-parallel size.

        Each rank takes whole heads. KV heads are replicated where there are fewer of them than
        ranks.
        """
        queries, keys = self.query_heads, self.kv_heads
        counts = queries, keys, (self.local_attention or self).kv_heads
        linear_keys = self.linear_attention.key_heads if self.linear_attention else 0
        sizes = [
            n
            for n in range(1, queries + 1)
            if not (
                queries % n or linear_keys % n or any(count % n and n % count for count in counts)
            )
        ]
        if ranks not in sizes:
            linear = f", and the {linear_keys} of linear_num_key_heads" * bool(linear_keys)
            raise SetupError(
                f"tensor_parallel_size is {ranks}, which does not divide the model's {queries} "
                f"attention head{'s' * (queries > 1)} and {keys} KV head{'s' * (keys > 1)}"
                f"{linear}: use one of {', '.join(map(str, sizes))}"
            )
