"""Sizes the KV cache, and says which setting to change when memory runs out."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from replica import hardware
from replica.errors import SetupError
from replica.model_config.spec import ModelSpec
from replica.worker.kv_cache import num_state_blocks, pool_page_bytes
from warmroute_kernels.interface import PAGE_SIZE, Kernels

_CPU_SHARE = 0.25  # of free memory, for all replicas together
_CPU_MAX_TOKENS = 1 << 20
_GPU_RESERVE = 1 << 28  # for cuBLAS's kernels, which load on first use, and for fragmentation
_REMEDIES = {
    "weights": "the weights: raise tensor_parallel_size, or choose a smaller dtype or model",
    "adapters": "the LoRA adapters: lower max_loras",
    "step": "the largest step: lower max_num_batched_tokens or max_num_seqs, or set enforce_eager",
    "cache": "the KV cache: lower gpu_memory_utilization or kv_cache_tokens",
}


@contextmanager
def explain_oom(purpose: str) -> Iterator[None]:
    """Turn an out-of-memory error into a SetupError that names the setting to change."""
    try:
        yield
    except MemoryError as error:
        setting = "max_loras" if purpose == "adapters" else "host_cache_gb"
        raise SetupError(f"lower {setting}: {error}") from None
    except RuntimeError as error:
        # torch's allocator, CUDA itself and Triton use the first words, and cuBLAS the second.
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        raise SetupError(f"the GPU has too little memory for {_REMEDIES[purpose]}") from None


class MemoryProfiler:
    """Finds how much memory is left for the KV cache. Create it before loading the weights."""

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self._settings = spec.settings
        self._block_bytes = pool_page_bytes(spec, kernels) * spec.settings.block_size // PAGE_SIZE
        self._num_groups = len(spec.kv_groups)
        # What a sequence needs beside its KV: its state, and the snapshot that it starts from.
        self._state_tokens = 2 * num_state_blocks(spec, kernels) * spec.settings.block_size
        slots = min(spec.settings.max_loras, len(spec.adapters))
        self._adapter_bytes = slots * spec.max_adapter_bytes // spec.settings.tensor_parallel_size
        self._on_gpu = spec.settings.device == "cuda"
        if self._on_gpu:
            _empty_cache()
            self._free_at_start, self._total = torch.cuda.mem_get_info()

    def record_peak(self, num_blocks: int) -> None:
        """Record the GPU's free memory, not counting the current KV cache of `num_blocks`.

        Call it after the largest step, while torch's allocator still holds that step's memory.
        It asks the driver, whose count also covers CUDA graphs, cuBLAS and NCCL.
        """
        cache_bytes = num_blocks * self._block_bytes
        free, _ = torch.cuda.mem_get_info()
        self._free_at_peak: int = free + cache_bytes

    def num_device_blocks(self) -> int:
        """`kv_cache_tokens` counts tokens that have a block in every KV group.

        A sequence of that length must fit, so two recurrent states come on top.
        """
        settings = self._settings
        token_bytes = self._num_groups * self._block_bytes // settings.block_size
        if self._on_gpu:
            _empty_cache()
            free = self._free_at_peak - _GPU_RESERVE
            used = self._free_at_start - self._free_at_peak
            budget = min(free, settings.gpu_memory_utilization * self._total - used)
            tokens = int(budget // token_bytes)
            remedy = "raise gpu_memory_utilization or tensor_parallel_size"
        else:
            free, processes = hardware.free_memory(), settings.max_workers
            free -= processes * self._adapter_bytes  # slots take up memory only as they fill
            tokens = min(int(_CPU_SHARE * free / processes // token_bytes), _CPU_MAX_TOKENS)
            remedy = "free some memory"
        if settings.kv_cache_tokens:
            tokens = settings.kv_cache_tokens + self._state_tokens
        if tokens < settings.block_size + self._state_tokens:
            raise SetupError(f"the model leaves no memory for the KV cache: {remedy}")
        if tokens * token_bytes > free:
            raise SetupError(
                f"kv_cache_tokens = {tokens - self._state_tokens} needs "
                f"{tokens * token_bytes / 2**30:.1f} GiB, "
                f"but {max(0, free) / 2**30:.1f} GiB is free"
            )
        return tokens // settings.block_size * self._num_groups


def num_host_blocks(spec: ModelSpec, kernels: Kernels) -> int:
    """The number of blocks that fit in `host_cache_gb`, which a replica's ranks share."""
    settings, free = spec.settings, hardware.free_memory()
    rank_bytes = 1e9 * settings.host_cache_gb / settings.tensor_parallel_size
    # A GPU worker pins its host cache at once. A CPU worker's takes memory only as it fills, so
    # `free` may not yet reflect the other replicas' caches.
    num_replicas = 1 if kernels.is_async else settings.effective_max_replicas
    if 1e9 * settings.host_cache_gb * num_replicas > free:
        size = f"host_cache_gb is {settings.host_cache_gb:g} for each replica"
        raise SetupError(f"{size}, but the host has {free / 1e9:.1f} GB free")
    return int(rank_bytes * PAGE_SIZE / pool_page_bytes(spec, kernels) / settings.block_size)


def _empty_cache() -> None:
    gc.collect()
    torch.cuda.empty_cache()
