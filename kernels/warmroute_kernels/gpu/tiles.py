"""The kernels' tile shapes, by card. They are tables because autotuning would compile late.

A shape that `python -m benchmarks gpu --sweep` has measured comes first. Any other case follows
rules that were drawn from the compiler's output.
"""

from typing import NamedTuple

import torch
import triton

from warmroute_kernels.interface import Heads

_MIN_PART = {"narrow": 128, "wide": 256}


class Tile(NamedTuple):
    rows: int  # a row is one query head of one token
    tokens: int
    keys: int  # read in one turn of the loop
    warps: int
    stages: int
    programs: int  # for each KV head, that the card runs at once
    min_part: int  # keys; a shorter part would cost more to merge than it saves


class Tiles(NamedTuple):
    narrow: Tile  # for decodes, which are bound by memory
    wide: Tile  # for prefills and shared prefixes, which are bound by arithmetic


class AttentionCase(NamedTuple):
    kind: str  # narrow or wide
    card: tuple[int, int]  # its major version, and a multiprocessor's KiB of shared memory
    group: int
    size: int  # of a head, padded
    value_bytes: int
    quantized: bool


class AttentionShape(NamedTuple):
    """What is free to choose in a `Tile`."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs on a multiprocessor


class AwqCase(NamedTuple):
    kind: str  # narrow, for few tokens, or wide
    card: tuple[int, int]
    depth: int  # inputs in one turn of the loop


class AwqShape(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def padded_size(heads: Heads) -> int:
    return max(16, int(triton.next_power_of_2(heads.size)))


def card_of(device: torch.device) -> tuple[int, int]:
    card = torch.cuda.get_device_properties(device)
    return card.major, card.shared_memory_per_multiprocessor >> 10


def choose_tiles(heads: Heads, value_bytes: int, quantized: bool, device: torch.device) -> Tiles:
    case = card_of(device), heads.group, padded_size(heads), value_bytes, quantized
    shapes = {kind: attention_shape(AttentionCase(kind, *case)) for kind in Tiles._fields}
    return Tiles(*(tile_of(kind, shape, heads, device) for kind, shape in shapes.items()))


def tile_of(kind: str, shape: AttentionShape, heads: Heads, device: torch.device) -> Tile:
    rows, keys, warps, stages, resident = shape
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    programs = max(1, resident * processors // heads.kv)
    return Tile(rows, rows // heads.group, keys, warps, stages, programs, _MIN_PART[kind])


def attention_shape(case: AttentionCase) -> AttentionShape:
    if case in MEASURED_ATTENTION:
        return MEASURED_ATTENTION[case]
    (major, shared_kib), key_bytes = case.card, case.size * case.value_bytes
    slim, roomy = key_bytes <= 256 and case.value_bytes == 2, shared_kib >= 160
    if case.quantized:  # codes are widened in registers, which leaves fewer for the tile
        slim, roomy = False, False
    group_rows = int(triton.next_power_of_2(case.group))

    if case.kind == "narrow":
        rows, keys = max(16, group_rows), min(64, max(16, (16384 if roomy else 8192) // key_bytes))
        # Triton shares the stages between a page's number and the page, so 5 keeps two loads ahead.
        return AttentionShape(rows, keys, warps=4 if rows <= 32 else 8, stages=5, resident=2)

    rows = max(128 if slim else 64 if key_bytes <= 512 else 32, group_rows)
    # Before Hopper, operands pass through registers, and 64 keys would spill.
    keys = 64 if slim and major >= 9 else 32 if key_bytes <= 512 else 16
    return AttentionShape(rows, keys, warps=8, stages=5 if roomy or slim else 3, resident=1)


def awq_shape(case: AwqCase, value_bytes: int) -> AwqShape:
    if case in MEASURED_AWQ and value_bytes == 2:  # float32 would need twice the shared memory
        return MEASURED_AWQ[case]
    # Few tokens are bound by memory, and narrow tiles give every multiprocessor some to read.
    return AwqShape(16, 32, 4, 4) if case.kind == "narrow" else AwqShape(64, 128, 8, 2)


# Paste what the sweep prints below these lines.
MEASURED_ATTENTION: dict[AttentionCase, AttentionShape] = {}
MEASURED_AWQ: dict[AwqCase, AwqShape] = {}
