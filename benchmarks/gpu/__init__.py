"""Checks the GPU path against the reference, then measures it. It needs no Ray and no weights."""
