"""Checks the GPU path against the reference, then measures it. It needs no Ray and no weights."""

from benchmarks.gpu.command import add_arguments, run

__all__ = ["add_arguments", "run"]
