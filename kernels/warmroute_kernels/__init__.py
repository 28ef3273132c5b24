"""The model's kernels, implemented in `reference` (torch), `cpu` (Numba) and `gpu` (Triton)."""
