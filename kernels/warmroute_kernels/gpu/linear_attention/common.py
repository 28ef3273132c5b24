"""What the recurrent layers' kernels share: the tasks' layout, a state's tiles, and the gates."""

import triton
import triton.language as tl

from warmroute_kernels.gpu import schedule
from warmroute_kernels.gpu.linear_attention import tasks
from warmroute_kernels.gpu.rowwise import sigmoid

SHORT, LONG, CHUNKS = map(tl.constexpr, schedule.STATE_LISTS)
SEGMENT_FIELDS = tl.constexpr(tasks.SEGMENT_FIELDS)
SEQUENCE_FIELDS = tl.constexpr(tasks.SEQUENCE_FIELDS)
CHUNK_FIELDS = tl.constexpr(tasks.CHUNK_FIELDS)


@triton.jit
def locate(
    pool: tl.tensor,
    table: tl.tensor,
    tile: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    TILES_PER_PAGE: tl.constexpr,
    TILE_FLOATS: tl.constexpr,
) -> tl.tensor:
    """A pointer to a tile of the state that has this page table. A pool may exceed 2**31 floats."""
    page = tl.load(table + tile // TILES_PER_PAGE)
    return pool + page.to(tl.int64) * PAGE_STRIDE + tile % TILES_PER_PAGE * TILE_FLOATS


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + 1e-6)


@triton.jit
def load_gates(
    row: tl.tensor, decay: tl.tensor, head: tl.tensor, mask: tl.tensor, V_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A head's beta and the logarithm of its decay, from a row of gates. Both are 0 if masked."""
    b = tl.load(row + head, mask=mask, other=0.0).to(tl.float32)
    a = tl.load(row + V_HEADS + head, mask=mask, other=0.0).to(tl.float32)
    a += tl.load(decay + V_HEADS + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return tl.where(mask, sigmoid(b), 0.0), tl.where(mask, -tl.load(decay + head) * softplus, 0.0)
