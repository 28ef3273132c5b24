"""Checks a device, and chooses its kernels and its threads."""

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
from replica.model_config.spec import ModelSpec
from replica.worker.cores import FreeCores
from replica.worker.layers.tensor_parallel import Shard
from warmroute_kernels.interface import Kernels

_USE_CPU = "or set device to cpu"


def create_kernels(spec: ModelSpec, shard: Shard) -> Kernels:
    settings, heads = spec.settings, shard.heads(spec.architecture)
    _, *windowed = spec.kv_groups
    window_heads = shard.heads(spec.architecture, windowed[0][0]) if windowed else None
    kv_dtype = torch.float8_e4m3fn if spec.kv_dtype == "fp8" else getattr(torch, spec.kv_dtype)
    if settings.device == "cuda":
        device = init_gpu(shard)
        from warmroute_kernels.gpu.kernels import GpuKernels

        # transformers' code may synchronize with the GPU, which a CUDA graph cannot capture.
        eager = settings.enforce_eager or spec.architecture.transformers_backend
        graph_tokens = 0 if eager else settings.max_num_batched_tokens
        dtype = getattr(torch, spec.dtype)
        return GpuKernels(heads, dtype, kv_dtype, device, graph_tokens, window_heads=window_heads)

    from warmroute_kernels.cpu.arithmetic import choose_dot
    from warmroute_kernels.cpu.kernels import CpuKernels

    compute_dtype = settings.cpu_compute_dtype
    try:
        dot = None if compute_dtype == "float32" else choose_dot(compute_dtype == "bfloat16")
    except ValueError as error:
        raise SetupError(str(error)) from None
    if dot and settings.kv_cache_dtype == "auto":
        kv_dtype = torch.bfloat16
    threads = settings.cpu_threads or max(1, hardware.usable_cores() // shard.world_size)
    kernels = CpuKernels(
        heads, kv_dtype, threads, settings.quantization == "int8", dot, window_heads
    )
    torch.set_num_threads(kernels.threads)
    return kernels


def make_thread_adjuster(spec: ModelSpec, kernels: Any) -> Callable[[], None]:
    """Return a function to call before each step. It sets the CPU threads to the free cores."""
    max_threads = getattr(kernels, "threads", 0)
    if spec.settings.cpu_threads or not max_threads:
        return lambda: None
    replicas = spec.settings.max_workers // spec.settings.tensor_parallel_size  # of all models
    fair_share = max(1, max_threads // replicas)
    # The machine's idle time does not show how much of a container's quota is left.
    if quota := hardware.core_quota():
        max_threads = min(max_threads, max(1, quota // spec.settings.max_workers))
    cores = FreeCores(max_threads, initial_cores=fair_share)

    def adjust_threads() -> None:
        if (threads := cores.count(time.monotonic())) != kernels.threads:
            kernels.threads = threads
            torch.set_num_threads(threads)

    return adjust_threads


def describe_hardware(kernels: Kernels) -> str:
    if kernels.is_async:
        return torch.cuda.get_device_name()
    threads = _count(torch.get_num_threads(), "thread")
    parts = f"{torch.backends.cpu.get_cpu_capability()} CPU", arithmetic_of(kernels), threads
    return ", ".join(filter(None, parts))


def arithmetic_of(kernels: Kernels) -> str:
    """What this processor decides of a cached page's bits. Only bfloat16 on a CPU names any."""
    return getattr(kernels, "arithmetic", "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def init_gpu(shard: Shard) -> torch.device:
    """Check this rank's GPU, and make it the current device."""
    check_cuda()
    if (count := torch.cuda.device_count()) < shard.world_size:
        found = _count(count, "GPU")
        raise SetupError(f"tensor_parallel_size is {shard.world_size}, but CUDA finds {found}")
    torch.cuda.set_device(shard.rank)
    if torch.cuda.get_device_capability() < (8, 0):
        name = torch.cuda.get_device_name()
        raise SetupError(f"the {name} is too old: use a GPU from Ampere (sm_80) on, {_USE_CPU}")
    return torch.device("cuda", shard.rank)


def check_cuda() -> None:
    if not torch.backends.cuda.is_built():
        raise SetupError(f"this torch has no CUDA support: install a CUDA build, {_USE_CPU}")
    if not torch.cuda.is_available():
        raise SetupError(
            "CUDA finds no GPU: install or update the NVIDIA driver "
            f"(this torch needs one for CUDA {torch.version.cuda}), {_USE_CPU}"
        )
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        raise SetupError(f"Triton needs a C compiler: install gcc or set CC, {_USE_CPU}")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        raise SetupError(f"Triton needs Python's headers: install python3-dev, {_USE_CPU}")
