"""Every setting, for `serve run`, `warmroute serve` and `LLM` alike."""

import re
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args, get_origin

from replica.errors import SetupError
from replica.kv_store.location import parse_bucket

MAX_SPECULATIVE_TOKENS = 64

# int8, and vLLM's names for the formats of checkpoints
_Quantization = Literal[
    "int8",
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "fp8",
    "fbgemm_fp8",
    "compressed-tensors",
    "mxfp4",
]


def _setting(default: Any, description: str, *, positive: bool = False, shown: bool = True) -> Any:
    metadata = {"description": description, "positive": positive}
    return field(default=default, repr=shown, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = field(metadata={"description": "A Hugging Face model name, or a folder."})
    served_model_name: str | tuple[str, ...] | None = _setting(
        None, "The model's name in the API, or several. Replies have the first."
    )
    revision: str | None = _setting(None, "The hub branch, tag or commit.")
    device: Literal["auto", "cpu", "cuda"] = _setting("auto", "Where the model runs.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _setting(
        "auto", "The type of the weights."
    )
    kv_cache_dtype: Literal["auto", "float16", "float32", "fp8", "int8", "int4"] = _setting(
        "auto", "The type of cached keys and values."
    )
    quantization: _Quantization | None = _setting(  # noqa: RUF009
        None, "With int8, weights are quantized at load. Another name checks the checkpoint's."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _setting(
        "auto", "With dummy, the weights are random."
    )
    trust_remote_code: bool = _setting(False, "Run modelling code that comes with the model.")
    chat_template: str | None = _setting(
        None, "A Jinja template, or its file, in place of the model's.", shown=False
    )
    tools_first: bool = _setting(
        False, "Put the tools before the system prompt, if the template has them after it."
    )
    max_model_len: int | None = _setting(
        None, "The most tokens in a prompt and its answer.", positive=True
    )
    lora_modules: tuple[str, ...] = _setting(
        (), "A LoRA adapter in PEFT's format, as NAME=PATH or a hub name."
    )
    max_loras: int = _setting(8, "The most adapters that a replica runs at once.", positive=True)

    max_num_seqs: int = _setting(256, "The most sequences that run at once.", positive=True)
    max_num_batched_tokens: int = _setting(4096, "The most tokens in a step.", positive=True)
    max_step_ms: float = _setting(100.0, "The time that a step should take.", positive=True)
    speculative_tokens: int = _setting(7, "The most tokens guessed ahead of a step. 0 is off.")
    cpu_threads: int | None = _setting(None, "Threads for each worker on a CPU.", positive=True)
    cpu_compute_dtype: Literal["auto", "float32", "bfloat16"] = _setting(
        "auto", "The type that a CPU multiplies in."
    )
    tensor_parallel_size: int = _setting(1, "Devices that share each replica.", positive=True)
    enforce_eager: bool = _setting(False, "Run a GPU without CUDA graphs.")

    enable_prefix_caching: bool = _setting(True, "Reuse prompts between requests.")
    block_size: int = _setting(16, "Tokens in a block, the unit of reuse.", positive=True)
    kv_cache_tokens: int | None = _setting(None, "Tokens in each replica's cache.", positive=True)
    gpu_memory_utilization: float = _setting(
        0.9, "The share of a GPU's memory that a replica may use.", positive=True
    )
    host_cache_gb: float = _setting(0.0, "Host memory for each replica's evicted blocks, in GB.")
    kv_store: str | None = _setting(
        None, "A folder or an s3:// URL that keeps cached blocks across restarts."
    )
    kv_store_gb: float = _setting(100.0, "The most that kv_store may hold, in GB.", positive=True)
    kv_store_write_mb_s: float = _setting(
        100.0, "The most that each replica writes to kv_store, in MB a second.", positive=True
    )
    eviction_policy: Literal["reuse", "lru"] = _setting("reuse", "Which block is evicted first.")
    warm_prompts: tuple[str, ...] = _setting(
        (), "A system prompt to compute at start-up and keep.", shown=False
    )
    enable_peer_copies: bool = _setting(True, "Let replicas copy cached blocks from each other.")
    handover_timeout_s: float = _setting(
        15.0, "How long a new or a leaving replica may spend copying prefixes. 0 is off."
    )

    min_replicas: int = _setting(1, "The fewest replicas. It may be 0.")
    max_replicas: int | None = _setting(None, "The most replicas.", positive=True)
    target_ttft_ms: float = _setting(
        2000.0, "Replicas are added when more prefill than this waits at each.", positive=True
    )
    scale_down_delay_s: float = _setting(
        60.0, "How long a replica is spare before it is removed.", positive=True
    )
    min_gateways: int = _setting(1, "The fewest gateways.", positive=True)
    max_gateways: int | None = _setting(None, "The most gateways.", positive=True)
    routing_policy: Literal["prefix", "round_robin"] = _setting(
        "prefix", "How a request's replica is chosen."
    )
    queue_timeout_s: float = _setting(
        120.0, "How long a request waits for a replica to start it.", positive=True
    )
    admission_timeout_s: float = _setting(
        90.0, "How long a long prompt may be held back to keep agents' sessions cached. 0 is off."
    )
    max_queued_requests: int | None = _setting(
        None, "The most requests that wait to start, at each gateway.", positive=True
    )
    step_timeout_s: float = _setting(
        30.0, "A worker that ends no step for this long is replaced.", positive=True
    )
    shutdown_timeout_s: float = _setting(
        5.0, "How long answers under way may take, once `warmroute serve` is told to stop."
    )
    allowed_origins: tuple[str, ...] = _setting(
        (), "An origin whose pages may call the API from a browser, or * for all."
    )
    api_key: str | None = _setting(
        None, "The key that clients must send. WARMROUTE_API_KEY sets it too.", shown=False
    )
    tenants_file: str | None = _setting(
        None, "A YAML list of tenants' keys and limits. WARMROUTE_TENANTS_FILE sets it too."
    )
    metrics_key: str | None = _setting(
        None, "A key that can only scrape /metrics. WARMROUTE_METRICS_KEY sets it too.", shown=False
    )
    otlp_traces_endpoint: str | None = _setting(
        None, "The URL of an OpenTelemetry collector, which gets a trace of each request."
    )
    extra_models: tuple[dict[str, Any], ...] = _setting(
        (), "The settings of one more model to serve at the same address.", shown=False
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            if get_origin(setting.type) is Literal and value not in get_args(setting.type):
                choices = ", ".join(get_args(setting.type))
                raise SetupError(f"{name} must be one of {choices}, not {value!r}")
            positive = setting.metadata.get("positive") and value is not None
            if positive and not 0 < value < float("inf"):
                raise SetupError(f"{name} must be above 0, not {value}")
        if not self.model:
            raise SetupError("model must not be empty")
        names = self.served_model_name
        if isinstance(names, list | tuple) and not all(isinstance(n, str) and n for n in names):
            raise SetupError("served_model_name must be a text or a list of texts, none empty")
        if self.block_size % 16:
            raise SetupError(f"block_size must be a multiple of 16, not {self.block_size}")
        if self.kv_cache_tokens is not None and self.kv_cache_tokens < self.block_size:
            raise SetupError(f"kv_cache_tokens must be at least block_size ({self.block_size})")
        if self.gpu_memory_utilization > 1:
            raise SetupError("gpu_memory_utilization must be at most 1")
        if self.quantization not in (None, *get_args(_Quantization)):
            choices = ", ".join(get_args(_Quantization))
            raise SetupError(f"quantization must be {choices} or unset, not {self.quantization!r}")
        if not 0 <= (drafts := self.speculative_tokens) <= MAX_SPECULATIVE_TOKENS:
            limit = MAX_SPECULATIVE_TOKENS
            raise SetupError(f"speculative_tokens must be 0 to {limit}, not {drafts}")
        timeouts = "handover_timeout_s", "shutdown_timeout_s", "admission_timeout_s"
        for name in "min_replicas", "host_cache_gb", *timeouts:
            if not 0 <= getattr(self, name) < float("inf"):
                raise SetupError(f"{name} must be at least 0, not {getattr(self, name)}")
        if isinstance(self.warm_prompts, str) or not all(
            prompt and isinstance(prompt, str) for prompt in self.warm_prompts
        ):
            raise SetupError("warm_prompts must be a list of texts, none of them empty")
        for name in "host_cache_gb", "kv_store", "warm_prompts":
            if getattr(self, name) and not self.enable_prefix_caching:
                raise SetupError(f"{name} needs enable_prefix_caching")
        if self.tenants_file == "":  # as from a variable that is not set. Nobody would need a key.
            raise SetupError("tenants_file must not be empty")
        if (url := self.otlp_traces_endpoint) and not re.match(
            r"https?://[^/\[\]]|https?://\[.+\]", url
        ):
            raise SetupError(
                "otlp_traces_endpoint must be a collector's HTTP address, like http://localhost:4318"
            )
        if self.kv_store:
            parse_bucket(self.kv_store)
        if self.effective_max_replicas < self.min_replicas:
            raise SetupError(f"max_replicas must be at least min_replicas ({self.min_replicas})")
        if self.effective_max_gateways < self.min_gateways:
            raise SetupError(f"max_gateways must be at least min_gateways ({self.min_gateways})")

    @property
    def served_model_names(self) -> tuple[str, ...]:
        names = self.served_model_name or self.model
        return tuple(dict.fromkeys(names)) if isinstance(names, list | tuple) else (names,)

    @property
    def effective_max_replicas(self) -> int:
        return self.max_replicas or max(1, self.min_replicas)

    @property
    def has_peers(self) -> bool:
        return (
            self.enable_peer_copies
            and self.enable_prefix_caching
            and self.effective_max_replicas > 1
        )

    @property
    def hands_over(self) -> bool:
        return self.has_peers and self.handover_timeout_s > 0

    @property
    def max_workers(self) -> int:
        return self.effective_max_replicas * self.tensor_parallel_size

    @property
    def effective_max_gateways(self) -> int:
        return self.max_gateways or max(self.min_gateways, self.effective_max_replicas)

    @property
    def effective_max_queued_requests(self) -> int:
        return self.max_queued_requests or max(64, self.max_num_seqs * self.effective_max_replicas)

    @property
    def max_replica_calls(self) -> int:
        """The calls that Serve lets a replica have open. More wait in Serve, in order of arrival.

        With tenants, all that the gateways admit must reach the scheduler, which orders them.
        Tenants within their shares may take a gateway's queue to twice its limit.
        """
        queued = self.effective_max_queued_requests * self.effective_max_gateways
        return 2 * self.max_num_seqs + 64 + (2 * queued if self.tenants_file else 0)

    @property
    def effective_admission_timeout_s(self) -> float:
        """It leaves a request that was held the time to start at a replica."""
        routes_by_cache = self.enable_prefix_caching and self.routing_policy == "prefix"
        return (
            min(self.admission_timeout_s, 0.75 * self.queue_timeout_s) if routes_by_cache else 0.0
        )

    def on_gpus(self, count: int) -> Self:
        """These settings for CUDA, with no more replicas than the GPUs can hold."""
        if count < (ranks := self.tensor_parallel_size):
            found = f"{count} GPU" + "s" * (count != 1)
            raise SetupError(f"tensor_parallel_size is {ranks}, but the replicas have only {found}")
        count //= ranks
        least, most = min(self.min_replicas, count), min(self.effective_max_replicas, count)
        return replace(self, device="cuda", min_replicas=least, max_replicas=most)


@dataclass(frozen=True, kw_only=True)
class SharingSettings(Settings):
    """Of one model among several, which share the machine's memory and cores."""

    other_workers: int = 0  # the most that the other models run on CPUs

    @property
    def max_workers(self) -> int:
        return super().max_workers + self.other_workers
