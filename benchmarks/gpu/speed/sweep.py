"""Autotunes tile shapes for the model. Each shape is a separate check, so a crash loses only one.

A shape's time is the geometric mean over the workloads that use its tile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from statistics import geometric_mean
from typing import Any

import torch
from torch.testing import assert_close
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from benchmarks.batches import attention
from benchmarks.gpu.checks.matmul_checks import FORMATS, RoundingReference, random_matrix
from benchmarks.gpu.checks.state_checks import check_delta_rule
from benchmarks.gpu.results import Candidate, Checks, Skipped
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.speed import kernel_times
from benchmarks.gpu.speed.kernel_times import DTYPE
from warmroute_kernels.gpu import tiles
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.gpu.matmul import products
from warmroute_kernels.gpu.matmul.packing import pack
from warmroute_kernels.gpu.tiles import AttentionCase, AttentionShape, DeltaShape, MatmulShape
from warmroute_kernels.interface import Heads, Kernels
from warmroute_kernels.reference import ReferenceKernels

_ATTENTION = {
    "narrow": [
        AttentionShape(16, keys, warps, stages, resident)
        for keys, warps, stages, resident in product((32, 64, 128), (2, 4), (3, 5), (2, 4))
    ],
    # Larger shapes than these spill registers, with heads of 128 on sm_90.
    "wide": [
        *(AttentionShape(64, keys, 4, stages, 2) for keys, stages in product((32, 64), (3, 5, 7))),
        *(AttentionShape(128, keys, 8, stages, 1) for keys, stages in product((32, 64), (3, 5, 7))),
        AttentionShape(128, 128, 8, 3, 1),
    ],
}
_MATMUL = {
    "narrow": [
        MatmulShape(16, columns, depth, 4, stages, resident)
        for columns, depth, (stages, resident) in product((64, 128), (128, 256), ((3, 4), (5, 2)))
    ],
    "medium": [
        MatmulShape(rows, columns, depth, 4, 4, 2)
        for rows, columns, depth in product((32, 64), (64, 128), (64, 128))
    ],
    "wide": [
        MatmulShape(rows, columns, depth, 8, 3, 1)
        for (rows, columns), depth in product(
            ((64, 128), (128, 128), (128, 256), (256, 128)), (64, 128)
        )
    ],
}
_DELTA = {
    "gated": [
        DeltaShape(chunk, recur_warps, 4, scan_warps, stages)
        for chunk, (recur_warps, scan_warps), stages in product(
            (32, 64), ((2, 4), (4, 4), (8, 8)), (2, 3)
        )
    ]
}
_MATMUL_TOKENS = {"narrow": (1, 16), "medium": (32, 128), "wide": (512, 4096)}
# A prefill, a later chunk, a draft, a read long enough to split, and decodes with a shared prefix.
_SPANS = [(0, 37), (260, 300), (40, 43), (700, 701), (330, 331), (321, 322), (340, 341), (350, 351)]
_SHARING = [(range(4, 8), 320)]


def checks(scale: Scale, device: torch.device) -> Checks:
    families: list[tuple[str, dict[str, list[Any]], Callable[..., Candidate]]] = [
        ("attention", _ATTENTION, _try_attention),
        ("delta rule", _DELTA, _try_delta_rule),
        *((name, _MATMUL, partial(_try_matmul, name)) for name in scale.timed_formats),
    ]
    for family, shapes, attempt in families:
        for kind, candidates in shapes.items():
            name, check = f"{kind} {family} tile", partial(attempt, scale, device, kind)
            yield f"{name}, present shape", partial(check, None)
            for shape in candidates[: scale.max_cases]:
                sizes = " ".join(f"{field}={size}" for field, size in shape._asdict().items())
                yield f"{name}, {sizes}", partial(check, shape)


def _try_attention(
    scale: Scale, device: torch.device, kind: str, shape: AttentionShape | None
) -> Candidate:
    heads, repeats, size = kernel_times.heads_of(scale), scale.repeats, DTYPE.itemsize
    card, padded = tiles.gpu_key(device), tiles.padded_size(heads)
    case = AttentionCase(kind, card, heads.group, padded, size, quantized=False)
    tried = shape or tiles.attention_shape(case)
    tile = tiles.make_tile(kind, tried, heads, device)
    both = tiles.choose_tiles(heads, size, False, device)._replace(**{kind: tile})
    kernels = GpuKernels(heads, DTYPE, DTYPE, device, tiles=both)
    with _skip_if_unsupported(shape):
        got = _attend(kernels, heads)
    assert_close(got, _expected_attention(heads), atol=3e-2, rtol=0)
    if kind == "narrow":
        times = [kernel_times.decode_s(kernels, repeats, *decode) for decode in scale.decodes]
    else:
        prefill = kernel_times.attention_s(kernels, repeats, [(0, scale.prefill)])
        times = [prefill, kernel_times.cascade_s(kernels, repeats, *scale.cascade)]
    time_us = 1e6 * geometric_mean(times)
    return Candidate("MEASURED_ATTENTION", _source(case), repr(tried), not shape, time_us)


def _try_delta_rule(
    scale: Scale, device: torch.device, _: str, shape: DeltaShape | None
) -> Candidate:
    heads, case = scale.delta_cases[0][0], tiles.delta_case(DTYPE, device)
    kernels = GpuKernels(kernel_times.heads_of(scale), DTYPE, DTYPE, device)
    kernels.delta_shape = tried = shape or kernels.delta_shape
    with _skip_if_unsupported(shape):
        check_delta_rule(kernels, heads)
    steps = [(0, scale.prefill)], [(16, 17)] * scale.batches[-1]
    times = [kernel_times.recurrent_s(kernels, heads, scale.repeats, spans) for spans in steps]
    time_us = 1e6 * geometric_mean(times)
    return Candidate("MEASURED_DELTA", _source(case), repr(tried), not shape, time_us)


def _try_matmul(
    name: str, scale: Scale, device: torch.device, kind: str, shape: MatmulShape | None
) -> Candidate:
    """Quantized weights are timed in linear layers. Only a mixture has a tile for the others."""
    stored, inputs = FORMATS[name], max(128, scale.model["hidden_size"])
    matrix = random_matrix(stored, inputs // 4, inputs, device)
    packed = pack([matrix], None, DTYPE, device)
    case = packed.case._replace(kind=kind)
    tried = shape or tiles.matmul_shape(case)
    x = torch.randn(tried.rows + 3, inputs, dtype=DTYPE, device=device)
    counts = [min(count, scale.prefill) for count in _MATMUL_TOKENS[kind]]
    with _skip_if_unsupported(shape):
        got = products.linear(x, packed, tried)
        if stored:
            times = [kernel_times.linear_s(scale, device, stored, n, tried) for n in counts]
        else:
            experts, top_k, *_ = scale.mixtures[0][1]
            counts = counts if kind == "narrow" else [n * experts // (2 * top_k) for n in counts]
            times = [kernel_times.mixture_s(scale, device, None, n, tried)[0] for n in counts]
    reference = RoundingReference(device)
    expected = reference.linear(x.float(), reference.pack(matrix))
    assert_close(got.float(), expected, atol=3e-2, rtol=3e-2)
    time_us = 1e6 * geometric_mean(times)
    return Candidate("MEASURED_MATMUL", _source(case), repr(tried), not shape, time_us)


@contextmanager
def _skip_if_unsupported(shape: object) -> Iterator[None]:
    """Skip a shape that fails to compile for this GPU. None, the current shape, must compile."""
    try:
        yield
    except (OutOfResources, CompilationError, PTXASError) as error:
        if shape is None:
            raise
        raise Skipped(f"{' '.join(str(error).split()):.200}") from None


def _attend(kernels: Kernels, heads: Heads) -> torch.Tensor:
    return attention(kernels, heads, _SPANS, sharing=_SHARING)


@cache
def _expected_attention(heads: Heads) -> torch.Tensor:
    return _attend(ReferenceKernels(heads, DTYPE, DTYPE), heads)


def _source(case: Any) -> str:
    """The case as Python source, without `kind=` so that it fits on a line."""
    return repr(case).replace("kind=", "").replace("'", '"')
