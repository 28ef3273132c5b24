"""Chooses a device's kernels, and sizes its KV cache."""

import os
import shutil
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from replica import hardware
from replica.errors import SetupError
from replica.model.spec import ModelSpec
from replica.worker.cores import FreeCores
from warmroute_kernels.interface import PAGE, Heads, Kernels

_CPU_MEMORY_SHARE = 0.25  # of free memory, for all replicas together
_CPU_MAX_TOKENS = 1 << 20
_USE_CPU = "or set device to cpu"


def heads_of(spec: ModelSpec) -> Heads:
    shape = spec.architecture
    return Heads(shape.query_heads, shape.kv_heads, shape.head_size)


def open_kernels(spec: ModelSpec) -> Kernels:
    settings, kv_dtype = spec.settings, getattr(torch, spec.kv_dtype)
    if settings.device == "cuda":
        check_cuda()
        from warmroute_kernels.gpu.kernels import GpuKernels

        return GpuKernels(heads_of(spec), getattr(torch, spec.dtype), kv_dtype, "cuda")

    from warmroute_kernels.cpu.kernels import CpuKernels

    threads = settings.cpu_threads or hardware.usable_cores()
    kernels = CpuKernels(heads_of(spec), kv_dtype, threads, settings.quantization == "int8")
    torch.set_num_threads(kernels.threads)
    return kernels


def thread_governor(spec: ModelSpec, kernels: Any) -> Callable[[], None]:
    """Return what to call before each step, so that it uses the cores that are free."""
    if spec.settings.cpu_threads or not (most := getattr(kernels, "threads", 0)):
        return lambda: None
    replicas = spec.settings.most_replicas
    share = max(1, most // replicas)
    if quota := hardware.core_quota():  # the machine's idle time says nothing of what is left of it
        most = min(most, max(1, quota // replicas))
    cores = FreeCores(most, share)

    def govern() -> None:
        if (threads := cores.count(time.monotonic())) != kernels.threads:
            kernels.threads = threads
            torch.set_num_threads(threads)

    return govern


def describe(kernels: Kernels) -> str:
    if kernels.device.type == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.backends.cpu.get_cpu_capability()} CPU, {torch.get_num_threads()} threads"


def check_cuda() -> None:
    if not torch.backends.cuda.is_built():
        raise SetupError(f"this torch has no CUDA support: install a CUDA build, {_USE_CPU}")
    if not torch.cuda.is_available():
        raise SetupError(f"CUDA finds no GPU: install or update the NVIDIA driver, {_USE_CPU}")
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        raise SetupError(f"Triton needs a C compiler: install gcc or set CC, {_USE_CPU}")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        raise SetupError(f"Triton needs Python's headers: install python3-dev, {_USE_CPU}")


def cache_blocks(spec: ModelSpec, kernels: Kernels) -> int:
    """Size the cache. Call it once the weights are loaded."""
    settings, shape = spec.settings, spec.architecture
    token_bytes = len(shape.windows) * kernels.page_bytes // PAGE
    if kernels.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        budget = min(free, settings.gpu_memory_utilization * total - torch.cuda.memory_reserved())
        # An upper estimate of a step's activations, and of the sampler's copies of the logits.
        budget -= 4 * settings.max_num_batched_tokens * (8 * shape.hidden_size + 4 * shape.mlp_size)
        budget -= 48 * settings.max_num_seqs * shape.vocab_size
        tokens, remedy = int(budget // token_bytes), "raise gpu_memory_utilization"
    else:
        free = hardware.free_memory()
        budget = _CPU_MEMORY_SHARE * free / settings.most_replicas
        tokens, remedy = min(int(budget // token_bytes), _CPU_MAX_TOKENS), "free some memory"
    tokens = settings.kv_cache_tokens or tokens
    if tokens * token_bytes > free:
        raise SetupError(
            f"kv_cache_tokens = {tokens} needs {tokens * token_bytes / 2**30:.1f} GiB, "
            f"but {free / 2**30:.1f} GiB is free"
        )
    if tokens < settings.block_size:
        raise SetupError(f"the weights leave no memory for the KV cache: {remedy}")
    return tokens // settings.block_size
