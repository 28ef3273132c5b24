"""Gives matrices one form, so that they can be concatenated, or be the experts of one layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from replica.logger import logger
from warmroute_kernels.weights import Matrix, QuantizedWeight


def fuse(matrices: Sequence[Matrix], name: str, dtype: torch.dtype) -> Matrix:
    """Concatenate matrices along their outputs."""
    parts: list[Any] = make_alike(matrices, name, dtype)
    if not isinstance(first := parts[0], QuantizedWeight):
        return torch.cat(parts)
    return first._replace(
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=None if first.zeros is None else torch.cat([part.zeros for part in parts]),
    )


def take_rows(matrix: Matrix, rows: torch.Tensor) -> Matrix:
    """The matrix of these outputs, in this order."""
    if not isinstance(matrix, QuantizedWeight):
        return matrix[rows]
    zeros = None if matrix.zeros is None else matrix.zeros[rows]
    return matrix._replace(codes=matrix.codes[rows], scales=matrix.scales[rows], zeros=zeros)


def make_alike(matrices: Sequence[Matrix], name: str, dtype: torch.dtype) -> list[Matrix]:
    """The same weights with one code type, group size and input order, or else as `dtype`."""
    weights = [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]
    if not weights:
        return [*matrices]
    if len(weights) < len(matrices) or not all(_can_share(weights[0], w) for w in weights):
        logger.warning(f"The parts of {name} are not quantized alike, so it is kept unquantized.")
        return [as_floats(matrix, dtype) for matrix in matrices]
    code_type = max(weights, key=lambda weight: weight.bits).code_type
    group = math.gcd(*(weight.group for weight in weights))
    has_zeros = any(w.zeros is not None or w.code_type != code_type for w in weights)
    scale_dtypes = {weight.scales.dtype for weight in weights}
    scale_dtype = scale_dtypes.pop() if len(scale_dtypes) == 1 else torch.float32
    quantize_inputs = all(weight.quantize_inputs for weight in weights)

    def convert(weight: QuantizedWeight) -> QuantizedWeight:
        scales, zeros = weight.scales.to(scale_dtype), weight.zeros
        if has_zeros and zeros is None:
            zeros = torch.full_like(scales, 2 ** (weight.bits - 1), dtype=torch.uint8)
        if (repeats := weight.group // group) > 1:
            scales = scales.repeat_interleave(repeats, 1)
            zeros = None if zeros is None else zeros.repeat_interleave(repeats, 1)
        return weight._replace(
            code_type=code_type, scales=scales, zeros=zeros, quantize_inputs=quantize_inputs
        )

    return [*map(convert, weights)]


def as_floats(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    return matrix.dequantize().to(dtype) if isinstance(matrix, QuantizedWeight) else matrix


def _can_share(a: QuantizedWeight, b: QuantizedWeight) -> bool:
    """4-bit integers are 8-bit ones too, given their zeros."""
    if a.code_type != b.code_type and {a.code_type, b.code_type} != {"int4", "int8"}:
        return False
    if a.input_order is None or b.input_order is None:
        return a.input_order is b.input_order
    return a.input_order.is_meta or torch.equal(a.input_order, b.input_order)
