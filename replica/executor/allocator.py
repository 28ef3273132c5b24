"""Tunes glibc's allocator for a process that KV blocks stream through."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # in malloc.h


def reuse_large_buffers() -> None:
    """Keep freed buffers of a few megabytes. Faulting one in anew costs more than filling it.

    These are the largest values that glibc would come to by itself.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
