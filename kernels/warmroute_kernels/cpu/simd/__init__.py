"""CPU feature detection, SIMD vector types, and the matmul microkernels."""
