"""Kernels compiled by Numba, whose results do not depend on batch size, chunking or threads."""
