"""Tidies the heap of a process that has finished starting."""

import ctypes
import gc


def settle_heap() -> None:
    """Keep the collector off what exists now, and give freed memory back to the system.

    A full collection of the libraries' objects would take several steps' time. Loading a tokenizer
    frees tens of megabytes, which glibc would keep.
    """
    gc.freeze()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
