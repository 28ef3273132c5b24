"""A decoder's tensor operations, three times: `reference` (torch), `cpu` (Numba), `gpu` (Triton)."""
