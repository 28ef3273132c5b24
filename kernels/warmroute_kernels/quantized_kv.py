"""Keys and values in 8 or 4 bits, in plain torch. The CPU and Triton kernels store the same codes.

A group of one token's values is `code * scale + zero`. Its scale and zero are bfloat16, in the high
and low half of one word. They are rounded outwards first, so that rounding them loses nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warmroute_kernels.interface import PAGE, Heads

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
BITS = {torch.int8: 8, INT4: 4}
MIN_SCALE = 1e-30
_GROUP = 32


class Format(NamedTuple):
    bits: int
    groups: int  # in a head

    @classmethod
    def of(cls, heads: Heads, kv_dtype: torch.dtype) -> "Format | None":
        """8 bits have levels enough for a whole head."""
        if kv_dtype not in BITS:
            return None
        split = BITS[kv_dtype] == 4 and heads.size % _GROUP == 0
        return cls(BITS[kv_dtype], heads.size // _GROUP if split else 1)

    def page_bytes(self, heads: Heads) -> int:
        """A page is its codes, then its words, each [keys or values, PAGE, KV heads, ...]."""
        return 2 * PAGE * heads.kv * (heads.size * self.bits // 8 + 4 * self.groups)

    def write(self, heads: Heads, cache: Tensor, slots: Tensor, new: Tensor) -> None:
        """`new` is [tokens, keys or values, KV heads, size]."""
        x, top = new.float().unflatten(-1, (self.groups, -1)), 2**self.bits - 1
        low = x.amin(-1, keepdim=True)
        zero = _to_bfloat16(low, away=low < 0)
        scale = ((x.amax(-1, keepdim=True) - zero) / top).clamp(min=MIN_SCALE)
        scale = _to_bfloat16(scale, away=scale > 0)
        codes = ((x - zero) / scale + 0.5).clamp(0, top).to(torch.uint8).flatten(-2)
        if self.bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        words = scale.view(torch.int32) | zero.view(torch.int32) >> 16 & 0xFFFF
        for part, value in zip(self._parts(heads, cache), (codes, words[..., 0]), strict=True):
            part[slots // PAGE, :, slots % PAGE] = value

    def read(self, heads: Heads, pages: Tensor) -> Tensor:
        """Return [pages, keys or values, PAGE, KV heads, size]."""
        codes, words = self._parts(heads, pages)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        scale, zero = (
            half.view(torch.float32)[..., None] for half in (words & -65536, words << 16)
        )
        return torch.flatten(codes.unflatten(-1, (self.groups, -1)) * scale + zero, -2)

    def _parts(self, heads: Heads, pages: Tensor) -> tuple[Tensor, Tensor]:
        shape, split = (2, PAGE, heads.kv, -1), PAGE * heads.kv * heads.size * self.bits // 4
        codes, words = pages[:, :split], pages[:, split:].view(torch.int32)
        return codes.unflatten(1, shape), words.unflatten(1, shape)


def _to_bfloat16(x: Tensor, away: Tensor) -> Tensor:
    """Round towards 0, or away from it."""
    return (x.view(torch.int32) + away.int() * 0xFFFF & -65536).view(torch.float32)
