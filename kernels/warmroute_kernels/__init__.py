"""Tensor operations, three times: `reference` (torch), `cpu` (Numba), `gpu` (Triton)."""
