"""Matmul kernels, one for each weight format."""
