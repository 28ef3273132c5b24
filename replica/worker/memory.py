"""Sizes the KV cache, and says which setting to change when memory runs out."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from replica import hardware
from replica.errors import SetupError
from replica.model_config.spec import ModelSpec
from warmroute_kernels.interface import PAGE, Kernels

_CPU_SHARE = 0.25  # of free memory, for all replicas together
_CPU_MAX_TOKENS = 1 << 20
_GPU_RESERVE = 1 << 28  # for cuBLAS's kernels, which load on first use, and for fragmentation
_REMEDIES = {
    "weights": "the weights: raise tensor_parallel_size, or choose a smaller dtype or model",
    "step": "the largest step: lower max_num_batched_tokens or max_num_seqs, or set enforce_eager",
    "cache": "the KV cache: lower gpu_memory_utilization or kv_cache_tokens",
}


@contextmanager
def needed_for(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise SetupError(f"lower host_cache_gb: {error}") from None
    except RuntimeError as error:
        # torch's allocator, CUDA itself and Triton use the first words, and cuBLAS the second.
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        raise SetupError(f"the GPU has too little memory for {_REMEDIES[purpose]}") from None


class Budget:
    """Make it before the weights are loaded."""

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self._settings = spec.settings
        self._token_bytes = len(spec.architecture.windows) * kernels.page_bytes // PAGE
        self._on_gpu = spec.settings.device == "cuda"
        if self._on_gpu:
            _return_unused()
            self._free_at_first, self._total = torch.cuda.mem_get_info()

    def note_peak(self, blocks: int) -> None:
        """Call it after the largest step, while torch holds on to what that took.

        The driver's count also covers CUDA graphs, cuBLAS and NCCL. `blocks` is the cache's size.
        """
        cache = blocks * self._settings.block_size * self._token_bytes
        self._free_at_peak: int = torch.cuda.mem_get_info()[0] + cache

    def cache_blocks(self) -> int:
        settings, token_bytes = self._settings, self._token_bytes
        if self._on_gpu:
            _return_unused()
            free, used = self._free_at_peak - _GPU_RESERVE, self._free_at_first - self._free_at_peak
            budget = min(free, settings.gpu_memory_utilization * self._total - used)
            tokens = int(budget // token_bytes)
            remedy = "raise gpu_memory_utilization or tensor_parallel_size"
        else:
            free, processes = hardware.free_memory(), settings.max_workers
            tokens = min(int(_CPU_SHARE * free / processes // token_bytes), _CPU_MAX_TOKENS)
            remedy = "free some memory"
        tokens = settings.kv_cache_tokens or tokens
        if tokens < settings.block_size:
            raise SetupError(f"the model leaves no memory for the KV cache: {remedy}")
        if tokens * token_bytes > free:
            raise SetupError(
                f"kv_cache_tokens = {tokens} needs {tokens * token_bytes / 2**30:.1f} GiB, "
                f"but {max(0, free) / 2**30:.1f} GiB is free"
            )
        return tokens // settings.block_size


def host_blocks(spec: ModelSpec, kernels: Kernels) -> int:
    """`host_cache_gb` is for all of a replica's ranks together."""
    settings, free = spec.settings, hardware.free_memory()
    own = 1e9 * settings.host_cache_gb / settings.tensor_parallel_size
    # Pinned memory is taken at once. A CPU's is taken as it fills, so other replicas' may not show.
    if (
        1e9 * settings.host_cache_gb * (1 if kernels.overlaps else settings.effective_max_replicas)
        > free
    ):
        size = f"host_cache_gb is {settings.host_cache_gb:g} for each replica"
        raise SetupError(f"{size}, but the host has {free / 1e9:.1f} GB free")
    page_bytes = len(spec.architecture.windows) * kernels.page_bytes
    return int(own * PAGE / page_bytes / settings.block_size)


def _return_unused() -> None:
    gc.collect()
    torch.cuda.empty_cache()
