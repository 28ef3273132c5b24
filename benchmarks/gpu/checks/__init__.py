"""Correctness: the Triton kernels and the whole engine, compared with the reference kernels."""
