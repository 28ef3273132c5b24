"""Everything about a model that a fleet must agree on, resolved once."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from replica.errors import SetupError
from replica.hardware import has_nvidia_gpu
from replica.kv_store.location import resolve_location
from replica.logger import logger
from replica.model_config.adapters import AdapterSpec, resolve_adapters
from replica.model_config.architecture import Architecture
from replica.model_config.compute_dtype import resolve_compute_dtype
from replica.model_config.families import KERNELS_ONLY, has_family, read_architecture
from replica.model_config.files import ModelFiles
from replica.model_config.fingerprint import (
    checkpoint_digest,
    digest_of,
    implementation_of,
    tokenizer_digest,
)
from replica.model_config.kv_groups import KVGroups, kv_groups
from replica.model_config.quantization.checks import check_quantization, with_quantization_config
from replica.model_config.transformers_backend import read_transformers_architecture
from replica.settings import Settings

PAGE_FORMAT = 2  # increase it when a change to the kernels alters what a cached page holds

# Keys of generation_config.json that become defaults, with their names in a request.
_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
# Unsupported keys that would change the output, each with its neutral value.
_UNIMPLEMENTED = {
    "num_beams": 1,
    "typical_p": 1,
    "guidance_scale": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class ModelSpec:
    # With `device` chosen, `revision` pinned, `chat_template` read and the keys removed.
    # `cpu_compute_dtype` is float32 if the model allows nothing else. `kv_store` is absolute.
    settings: Settings
    name: str  # the first served model name, which replies have
    architecture: Architecture
    dtype: str
    kv_dtype: str
    max_length: int
    end_tokens: tuple[int, ...]
    defaults: dict[str, Any]  # sampling defaults, for the fields that a request leaves out
    # The root of block hashes. Replicas can exchange KV blocks if their `arithmetic` is equal too.
    fingerprint: str
    # Equal between replicas whose token ids are interchangeable, as in most rolling updates.
    tokenizer_fingerprint: str
    warm_prompts: tuple[tuple[int, ...], ...] = ()  # as tokens, once `with_warm_prompts` has run
    max_length_reason: str = ""  # why `max_length` is not the context length in config.json
    checkpoint_digest: str = ""  # the part of `fingerprint` that comes from the files
    aliases: tuple[str, ...] = ()  # the other served model names
    suppressed_tokens: tuple[int, ...] = ()  # never sampled
    adapters: tuple[AdapterSpec, ...] = ()  # of `lora_modules`

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @cached_property
    def warm_prompt_arrays(self) -> list[NDArray[np.uint32]]:
        return [np.array(tokens, np.uint32) for tokens in self.warm_prompts]

    @property
    def kv_groups(self) -> KVGroups:
        return kv_groups(self.architecture, self.settings.tensor_parallel_size)

    @property
    def max_adapter_bytes(self) -> int:
        """The size of the largest adapter, which is held in the model's dtype."""
        parameters = max((adapter.num_parameters for adapter in self.adapters), default=0)
        return parameters * (4 if self.dtype == "float32" else 2)

    @property
    def max_length_note(self) -> str:
        """To append to the refusal of a long request. It may be empty."""
        reason = self.max_length_reason
        return reason and f" The limit is {self.max_length}: {reason}."

    def files(self) -> ModelFiles:
        return ModelFiles(self.settings.model, self.settings.revision)

    def check_files(self) -> None:
        """Refuse to load other files than those fingerprinted, which may be on another node."""
        files, settings = self.files(), self.settings
        if _checkpoint_digest(files, settings, self.architecture) == self.checkpoint_digest:
            return
        no_weights = replace(settings, load_format="dummy")
        if _checkpoint_digest(files, no_weights, self.architecture) != self.checkpoint_digest:
            if files.is_local and settings.load_format != "dummy":
                files.weights()  # if one is missing, say that
            raise SetupError(
                f"the config, weights or code of {settings.model!r} differ from those that "
                "the server was started with: give every node the same files, and start it again"
            )
        if settings.kv_store:  # it would give these weights the KV of any that were here before
            raise SetupError(
                "kv_store needs block hashes that cover the weights: "
                f"put those of {settings.model!r} on the head node too, and start it again"
            )
        logger.warning("The head node lacks the weights, so block hashes do not cover them.")


def chosen_device(settings: Settings) -> Literal["cpu", "cuda"]:
    if settings.device == "auto":
        return "cuda" if has_nvidia_gpu() else "cpu"
    return settings.device


def resolve(settings: Settings, files: ModelFiles | None = None) -> ModelSpec:
    """Fetch and check the model's config and tokenizer files, and its adapters.

    The model's weights are not downloaded.
    """
    files = files or ModelFiles(settings.model, settings.revision)
    config = with_quantization_config(files.read_json("config.json"), files)
    architecture = _read_architecture(config, files, settings)
    architecture.check_ranks(settings.tensor_parallel_size)
    if architecture.is_multimodal:
        config = config["text_config"] | {k: v for k, v in config.items() if v is not None}
    generation = files.read_json("generation_config.json")

    device = chosen_device(settings)
    if settings.quantization == "int8" and device != "cpu":
        raise SetupError("quantization: int8 runs only on a CPU")
    check_quantization(architecture, settings)
    dtype = _dtype(settings, config, architecture.model_type, device)
    compute_dtype = resolve_compute_dtype(settings, device, dtype, architecture)
    kv_dtype: str = settings.kv_cache_dtype
    if kv_dtype == "auto":
        # A CPU computes in float32, where float16 keeps three more bits than bfloat16 would.
        kv_dtype = "float16" if device == "cpu" and dtype == "bfloat16" else dtype

    max_length, max_length_reason = _max_length(settings.max_model_len, architecture)
    names, dummy = settings.served_model_names, settings.load_format == "dummy"
    tokenizer = tokenizer_digest(files)
    checkpoint = _checkpoint_digest(files, settings, architecture)
    int8 = settings.quantization == "int8"
    arithmetic = device, dtype, compute_dtype, int8, settings.tensor_parallel_size
    groups = kv_groups(architecture, settings.tensor_parallel_size)
    pages = kv_dtype, settings.block_size, PAGE_FORMAT
    return ModelSpec(
        settings=replace(
            settings,
            model=str(files.folder) if files.is_local else settings.model,
            revision=files.revision,
            device=device,
            cpu_compute_dtype=compute_dtype,
            chat_template=_template_text(settings.chat_template),
            kv_store=resolve_location(settings.kv_store) if settings.kv_store else None,
            api_key=None,
            metrics_key=None,
            # A recurrent state cannot take back a rejected draft.
            speculative_tokens=0 if architecture.linear_attention else settings.speculative_tokens,
        ),
        name=names[0],
        aliases=names[1:],
        architecture=architecture,
        dtype=dtype,
        kv_dtype=kv_dtype,
        max_length=max_length,
        end_tokens=_end_tokens(generation.get("eos_token_id"), config.get("eos_token_id")),
        defaults=_sampling_defaults(generation),
        fingerprint=digest_of(
            checkpoint, dummy, tokenizer, implementation_of(architecture, groups), arithmetic, pages
        ),
        tokenizer_fingerprint=digest_of(tokenizer, names[0], architecture.vocab_size, dummy),
        max_length_reason=max_length_reason,
        checkpoint_digest=checkpoint,
        suppressed_tokens=_suppressed_tokens(generation, architecture.vocab_size),
        adapters=resolve_adapters(settings.lora_modules, names),
    )


def _dtype(settings: Settings, config: dict[str, Any], model_type: str, device: str) -> str:
    dtype: str = settings.dtype
    if dtype == "auto":
        unnamed = "bfloat16" if model_type == "gpt_oss" else "float32"
        dtype = config.get("dtype") or config.get("torch_dtype") or unnamed
        if dtype not in ("bfloat16", "float16", "float32"):
            raise SetupError(f"config.json has dtype = {dtype!r}, which is not supported")
    # A CPU's activations are float32 whatever the weights are.
    if (dtype, device) == ("float16", "cuda") and model_type.startswith(("gemma2", "gemma3")):
        if settings.dtype != "auto":
            raise SetupError(f"dtype is float16, in which {model_type} overflows: use bfloat16")
        return "bfloat16"  # quantizers write float16 in any model's config
    return dtype


def _read_architecture(
    config: dict[str, Any], files: ModelFiles, settings: Settings
) -> Architecture:
    """For our kernels if they run it. A variant that they do not may still run on transformers'."""
    refusal = None
    if has_family(config):
        runs_own_code = settings.trust_remote_code and "auto_map" in config
        try:
            if config["model_type"] in KERNELS_ONLY or not runs_own_code:
                return read_architecture(config)
        except SetupError as error:
            if config["model_type"] in KERNELS_ONLY or "quantization_config" in config:
                raise
            refusal = error
    try:
        architecture = read_transformers_architecture(config, files, settings.trust_remote_code)
    except SetupError as error:
        raise refusal or error from None
    if settings.quantization or settings.tensor_parallel_size > 1:
        setting = "quantization" if settings.quantization else "tensor_parallel_size"
        reason = refusal or f"model_type = {config.get('model_type')!r} has no family of ours"
        raise SetupError(f"{setting} is not for the transformers backend, and {reason}")
    if refusal:
        logger.warning(f"The model runs on the slower transformers backend: {refusal}.")
    return architecture


def _max_length(max_model_len: int | None, architecture: Architecture) -> tuple[int, str]:
    """The context length, and why it is not the one in config.json, if it is not."""
    limit, reason = architecture.max_positions, architecture.max_positions_reason
    if max_model_len is None:
        if reason:
            logger.warning(f"The context length is {limit} tokens: {reason}.")
    elif max_model_len < limit:
        return max_model_len, f"max_model_len sets that, and the model allows {limit}"
    elif max_model_len > limit:
        refusal = f"max_model_len is {max_model_len}, but the model's limit is {limit}"
        raise SetupError(f"{refusal}: {reason}" if reason else refusal)
    return limit, reason


def _checkpoint_digest(files: ModelFiles, settings: Settings, architecture: Architecture) -> str:
    runs_own_code = settings.trust_remote_code and bool(architecture.transformers_backend)
    return checkpoint_digest(files, settings, runs_own_code)


def _template_text(setting: str | None) -> str | None:
    """The `chat_template` setting's Jinja source, whether it is inline or a path."""
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    try:
        raw = Path(setting).expanduser().read_bytes()
        text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        reason = f"chat_template is neither a template nor a text file: {error}"
        raise SetupError(reason) from None
    if "{{" not in text:
        raise SetupError(f"chat_template: {setting} holds no Jinja template")
    return text


def _end_tokens(*configured: int | list[int] | None) -> tuple[int, ...]:
    lists = [[ids] if isinstance(ids, int) else ids or [] for ids in configured]
    return tuple(sorted({token for ids in lists for token in ids}))


def _suppressed_tokens(generation: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    tokens = generation.get("suppress_tokens") or []
    if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
        raise SetupError("generation_config.json's suppress_tokens must be a list of token ids")
    return tuple(token for token in tokens if 0 <= token < vocab_size)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    for key, neutral in _UNIMPLEMENTED.items():
        if generation.get(key) not in (None, neutral):
            raise SetupError(f"generation_config.json has {key}, which is not supported")
    defaults = {"temperature": 0.0} if generation.get("do_sample") is False else {}
    configured = {name: generation.get(key) for key, name in _SAMPLING_KEYS.items()}
    return defaults | {name: value for name, value in configured.items() if value is not None}
