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


def open_kernels(spec: ModelSpec, shard: Shard) -> Kernels:
    settings, heads = spec.settings, shard.heads(spec.architecture)
    kv_dtype = getattr(torch, spec.kv_dtype)
    if settings.device == "cuda":
        device = take_gpu(shard)
        from warmroute_kernels.gpu.kernels import GpuKernels

        # Borrowed code may wait for the GPU, which a graph cannot hold.
        eager = settings.enforce_eager or spec.architecture.transformers_backend
        graph_tokens = 0 if eager else settings.max_num_batched_tokens
        return GpuKernels(heads, getattr(torch, spec.dtype), kv_dtype, device, graph_tokens)

    from warmroute_kernels.cpu.kernels import CpuKernels

    threads = settings.cpu_threads or max(1, hardware.usable_cores() // shard.ranks)
    kernels = CpuKernels(heads, kv_dtype, threads, settings.quantization == "int8")
    torch.set_num_threads(kernels.threads)
    return kernels


def thread_governor(spec: ModelSpec, kernels: Any) -> Callable[[], None]:
    """Return what to call before each step, so that it uses the cores that are free."""
    if spec.settings.cpu_threads or not (most := getattr(kernels, "threads", 0)):
        return lambda: None
    share = max(1, most // spec.settings.effective_max_replicas)
    if quota := hardware.core_quota():  # the machine's idle time says nothing of what is left of it
        most = min(most, max(1, quota // spec.settings.max_workers))
    cores = FreeCores(most, share)

    def govern() -> None:
        if (threads := cores.count(time.monotonic())) != kernels.threads:
            kernels.threads = threads
            torch.set_num_threads(threads)

    return govern


def describe(kernels: Kernels) -> str:
    if kernels.overlaps:
        return torch.cuda.get_device_name()
    return f"{torch.backends.cpu.get_cpu_capability()} CPU, {torch.get_num_threads()} threads"


def take_gpu(shard: Shard) -> torch.device:
    check_cuda()
    if (count := torch.cuda.device_count()) < shard.ranks:
        raise SetupError(f"tensor_parallel_size is {shard.ranks}, but CUDA finds {count} GPU(s)")
    torch.cuda.set_device(shard.rank)
    if torch.cuda.get_device_capability() < (8, 0):
        name = torch.cuda.get_device_name()
        raise SetupError(f"the {name} is too old: use a GPU from Ampere (sm_80) on, {_USE_CPU}")
    return torch.device("cuda", shard.rank)


def check_cuda() -> None:
    if not torch.backends.cuda.is_built():
        raise SetupError(f"this torch has no CUDA support: install a CUDA build, {_USE_CPU}")
    if not torch.cuda.is_available():
        raise SetupError(f"CUDA finds no GPU: install or update the NVIDIA driver, {_USE_CPU}")
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        raise SetupError(f"Triton needs a C compiler: install gcc or set CC, {_USE_CPU}")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        raise SetupError(f"Triton needs Python's headers: install python3-dev, {_USE_CPU}")
