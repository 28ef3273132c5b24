"""Writes and reads pages of 8-bit and 4-bit codes, in the layout of `quantized_kv.Format`.

Triton's `/` is approximate on a GPU, and a quotient that is off by a bit may round to another code.
So this and every other kernel divides with `tl.div_rn`.
"""

import triton
import triton.language as tl

from warmroute_kernels import interface, quantized_kv
from warmroute_kernels.gpu import schedule

_PAGE, _HEADER = tl.constexpr(interface.PAGE), tl.constexpr(schedule.HEADER)
_MIN_SCALE = tl.constexpr(quantized_kv.MIN_SCALE)


@triton.jit
def _locate(
    cache: tl.tensor,
    page: tl.tensor,
    vector: tl.tensor,
    KV_HEADS: tl.constexpr,
    BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The codes and the words of a page's vectors, which are numbered by kind, token and head."""
    vectors: tl.constexpr = 2 * _PAGE * KV_HEADS
    start = cache + page.to(tl.int64) * (vectors * (BYTES + 4 * GROUPS))
    words = (start + vectors * BYTES).to(tl.pointer_type(tl.int32))
    return start + vector * BYTES, words + vector * GROUPS


@triton.jit(do_not_specialize=["rows"])
def write(
    qkv: tl.tensor,
    cache: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A row is one group of one key or value. Its columns are pairs of neighbours."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, group = (
        row // (2 * KV_HEADS * GROUPS),
        row // GROUPS % (2 * KV_HEADS),
        row % GROUPS,
    )
    position = tl.load(step + _HEADER + 2 * token, mask=row < rows, other=0)
    table = tl.load(step + _HEADER + 2 * token + 1, mask=row < rows, other=-1)
    pairs: tl.constexpr = SIZE // GROUPS // 2
    pair = group * pairs + tl.arange(0, PADDED)[None, :]
    live = (table >= 0) & (tl.arange(0, PADDED) < pairs)[None, :]
    source = qkv + (token * (QUERIES + 2 * KV_HEADS) + QUERIES + head) * SIZE + 2 * pair
    even = tl.load(source, mask=live, other=0.0).to(tl.float32)
    odd = tl.load(source + 1, mask=live, other=0.0).to(tl.float32)

    top: tl.constexpr = 2.0**BITS - 1
    low = tl.min(tl.where(live, tl.minimum(even, odd), 1e38), 1)[:, None]
    high = tl.max(tl.where(live, tl.maximum(even, odd), -1e38), 1)[:, None]
    zero_bits = (low.to(tl.int32, bitcast=True) + tl.where(low < 0, 0xFFFF, 0)) & -65536
    zero = zero_bits.to(tl.float32, bitcast=True)
    scale = tl.maximum(tl.div_rn(high - zero, top), _MIN_SCALE)
    scale_bits = (scale.to(tl.int32, bitcast=True) + 0xFFFF) & -65536
    scale = scale_bits.to(tl.float32, bitcast=True)
    even = tl.minimum(tl.div_rn(even - zero, scale) + 0.5, top).to(tl.int32)
    odd = tl.minimum(tl.div_rn(odd - zero, scale) + 0.5, top).to(tl.int32)

    page = tl.load(step + table + position // _PAGE, mask=table >= 0, other=0)
    vector = (head // KV_HEADS * _PAGE + position % _PAGE) * KV_HEADS + head % KV_HEADS
    codes, words = _locate(cache, page, vector, KV_HEADS, SIZE * BITS // 8, GROUPS)
    tl.store(words + group, scale_bits | (zero_bits >> 16) & 0xFFFF, mask=table >= 0)
    if BITS == 4:
        tl.store(codes + pair, (even | odd << 4).to(tl.uint8), mask=live)
    else:
        tl.store(codes + 2 * pair, even.to(tl.uint8), mask=live)
        tl.store(codes + 2 * pair + 1, odd.to(tl.uint8), mask=live)


@triton.jit
def read(
    cache: tl.tensor,
    page: tl.tensor,
    vector: tl.tensor,
    stored: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """Return float32 [vectors, PADDED]. The padding is finite, and what is not stored is 0."""
    codes, words = _locate(cache, page, vector, KV_HEADS, SIZE * BITS // 8, GROUPS)
    byte = tl.arange(0, PADDED * BITS // 8)[None, :]
    x = tl.load(codes[:, None] + byte, mask=stored[:, None] & (byte < SIZE * BITS // 8), other=0)
    if BITS == 4:
        x = tl.interleave(x & 15, x >> 4)
    parts: tl.constexpr = 1 if GROUPS == 1 else PADDED * GROUPS // SIZE
    group = tl.arange(0, parts)[None, :]
    word = tl.load(words[:, None] + group, mask=stored[:, None] & (group < GROUPS), other=0)
    scale = (word & -65536).to(tl.float32, bitcast=True)[:, :, None]
    zero = (word << 16).to(tl.float32, bitcast=True)[:, :, None]
    x = tl.reshape(x, [x.shape[0], parts, PADDED // parts]).to(tl.float32)
    return tl.reshape(x * scale + zero, [x.shape[0], PADDED])
