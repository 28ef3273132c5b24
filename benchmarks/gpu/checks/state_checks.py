"""The recurrent layers' kernels against the reference, on the CPU. A mismatch raises."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

from benchmarks.batches import Span, batch_of, shared_tables
from benchmarks.gpu.results import Checks
from benchmarks.gpu.scale import Scale
from warmroute_kernels.gpu.kernels import GpuKernels
from warmroute_kernels.interface import Batch, Heads, Kernels, StateTables
from warmroute_kernels.reference import ReferenceKernels
from warmroute_kernels.state_layout import DeltaHeads, LayerState

# As shares of the largest value. The chunked kernels multiply in bfloat16 for float16 too.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1.5e-2, torch.bfloat16: 1.5e-2}
INPUTS = "random inputs", "repeated tokens", "strong decays", "large values"
# Decodes, short prefills and long ones, from position 0 and from later ones.
SPANS = [(0, 1), (31, 32), (5, 6), (0, 2), (14, 22), (0, 9), (15, 165), (0, 64)]
# Each is a sequence and the position that follows the snapshot.
SNAPSHOTS = [(1, 32), (4, 16), (4, 21), (6, 16), (6, 18), (6, 96), (7, 64)]
_TILES_PER_PAGE = 3


def state_batch(
    spans: Sequence[Span], pages: int, snapshots: Sequence[tuple[int, int]] = ()
) -> Batch:
    """A batch whose states and snapshots take that many shuffled pages each, from page 0 on."""
    batch = batch_of(spans, shared_tables([end for _, end in spans]))
    tokens = [batch.starts[n] + position - spans[n][0] - 1 for n, position in snapshots]
    numbers = np.random.default_rng(0).permutation((len(spans) + len(tokens)) * pages)
    own, copies = np.split(numbers.astype(np.int32).reshape(-1, pages), [len(spans)])
    return replace(batch, state_tables=StateTables(own, np.array(tokens, np.int32), copies))


def random_step(
    heads: DeltaHeads, spans: Sequence[Span], snapshots: Sequence[tuple[int, int]] = ()
) -> tuple[Batch, LayerState]:
    """For the second of two layers. The pages that hold no state yet are NaN."""
    page_floats = _TILES_PER_PAGE * heads.tile_floats + 16
    pages = heads.num_pages(2, 4 * page_floats)
    batch = state_batch(spans, pages, snapshots)
    pool = torch.full(((len(spans) + len(snapshots)) * pages, page_floats), torch.nan)
    assert batch.state_tables
    held = batch.state_tables.pages[[begin > 0 for begin, _ in spans]].flatten().tolist()
    pool[held] = 0.3 * torch.randn(len(held), page_floats, generator=torch.manual_seed(0))
    return batch, LayerState(heads, pool, heads.layer_tiles)


def delta_inputs(heads: DeltaHeads, tokens: int, kind: str = INPUTS[0]) -> list[Tensor]:
    """qkv, the gates and the decay, which are one of the `INPUTS`."""
    random = partial(torch.randn, generator=torch.manual_seed(1))
    qkv, b, a = random(tokens, heads.channels), *random(2, tokens, heads.value)
    rates, keys_end = torch.logspace(-3, 0, heads.value), 2 * heads.key * heads.key_size
    if kind == "repeated tokens":  # with hardly any decay, and beta from 0.4 to nearly 1
        qkv, a = qkv[0] + 0.003 * qkv, torch.full_like(a, -9)
        b = torch.linspace(-0.4, 7, heads.value).expand_as(b)
    elif kind == "strong decays":  # some of which leave nothing, among some that keep all
        a, rates = torch.where(a > 1, 3000 * a, a - 6), 30 * rates
    elif kind == "large values":  # and small keys. Their quotient is beyond float16.
        qkv[:, :keys_end] *= 0.003
        qkv[:, keys_end:] *= 9000
    return [qkv, torch.cat([b, a], 1), torch.stack([rates, random(heads.value)])]


def check_delta_rule(kernels: GpuKernels, heads: DeltaHeads, kind: str = INPUTS[0]) -> None:
    def results(backend: Kernels) -> list[Tensor]:
        batch, state = random_step(heads, SPANS, SNAPSHOTS)
        state = state._replace(pool=state.pool.to(backend.device))
        qkv, gates, decay = delta_inputs(heads, len(batch.positions), kind)
        inputs = backend.from_torch(qkv), backend.from_torch(gates), backend.constant(decay)
        out = backend.delta_rule(*inputs, state, backend.plan(batch))
        return [out.float().cpu(), state.pool.cpu()]

    for got, expected in zip(results(kernels), results(_reference(kernels)), strict=True):
        tolerance = TOLERANCE[kernels.dtype] * float(expected.nan_to_num().abs().max())
        assert_close(got, expected, atol=tolerance, rtol=0, equal_nan=True)


def check_conv(kernels: GpuKernels, heads: DeltaHeads) -> None:
    def results(backend: Kernels) -> tuple[Tensor, Tensor]:
        batch, state = random_step(heads, SPANS, SNAPSHOTS)
        state = state._replace(pool=state.pool.to(backend.device))
        random = partial(torch.randn, generator=torch.manual_seed(1))
        x = backend.from_torch(random(len(batch.positions), heads.channels + 16))
        weight = backend.constant(random(heads.conv_width, heads.channels))
        out = backend.short_conv(x, weight, state, backend.plan(batch))
        # Nothing reads the rest of the history's last tile, which only the reference writes.
        if used := (heads.conv_width - 1) * heads.channels % heads.tile_floats:
            assert batch.state_tables
            column, place = divmod(2 * heads.layer_tiles - 1, _TILES_PER_PAGE)
            tables = np.concatenate([batch.state_tables.pages, batch.state_tables.snapshot_pages])
            rest = slice(place * heads.tile_floats + used, (place + 1) * heads.tile_floats)
            state.pool[tables[:, column].tolist(), rest] = 0
        return out.cpu(), state.pool.cpu()

    (out, pool), (expected, expected_pool) = results(kernels), results(_reference(kernels))
    assert_close(out, expected)
    assert_close(pool, expected_pool, atol=0, rtol=0, equal_nan=True)


def _reference(kernels: GpuKernels) -> ReferenceKernels:
    return ReferenceKernels(kernels.heads, kernels.dtype, kernels.kv_dtype)


def checks(scale: Scale, device: torch.device) -> Checks:
    def check(heads: DeltaHeads, dtype: torch.dtype, kind: str | None) -> None:
        kernels = GpuKernels(Heads(1, 1, 16), dtype, dtype, device)
        return check_delta_rule(kernels, heads, kind) if kind else check_conv(kernels, heads)

    for heads, dtype in scale.delta_cases:
        shape = f"{heads.key}/{heads.value} heads of {heads.key_size} in {dtype}"
        bound = partial(check, heads, getattr(torch, dtype))
        yield f"short convolution, {shape}", partial(bound, None)
        for kind in INPUTS[: scale.max_cases]:
            yield f"delta rule, {shape}, {kind}", partial(bound, kind)
