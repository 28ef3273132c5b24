"""Copies pages between pools, on the device or in the host's pinned memory."""

import weakref

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 32  # enough to saturate PCIe, and few enough to leave the GPU to the forward pass
_BLOCK_WORDS = 4096


def pin(pool: Tensor) -> None:
    """Pin in place, since torch would round its own pinned memory up to a power of two."""
    runtime, address = torch.cuda.cudart(), pool.data_ptr()
    if int(runtime.cudaHostRegister(address, pool.nbytes, 0)):
        raise MemoryError("the memory cannot be pinned")
    weakref.finalize(pool.untyped_storage(), runtime.cudaHostUnregister, address).atexit = False


def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """Each row of `pairs` is (source page, target page)."""
    planes, _, words = source.shape
    sizes = len(pairs), source.shape[1], target.shape[1]
    _copy[(_PROGRAMS,)](source, target, pairs, *sizes, planes, words, _BLOCK_WORDS, num_warps=8)


@triton.jit(do_not_specialize=["count", "source_pages", "target_pages"])
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    pairs: tl.tensor,
    count: tl.tensor,
    source_pages: tl.tensor,
    target_pages: tl.tensor,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), count * PLANES, tl.num_programs(0)):
        pair, plane = pairs + 2 * (task // PLANES), tl.cast(task % PLANES, tl.int64)
        source_page = source + (plane * source_pages + tl.load(pair)) * WORDS
        target_page = target + (plane * target_pages + tl.load(pair + 1)) * WORDS
        for start in range(0, WORDS, BLOCK):
            word = start + tl.arange(0, BLOCK)
            tl.store(
                target_page + word,
                tl.load(source_page + word, mask=word < WORDS),
                mask=word < WORDS,
            )
