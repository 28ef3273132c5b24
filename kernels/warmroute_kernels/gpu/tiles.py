"""The attention kernel's shapes, by card. They are tables because autotuning would compile late."""

from typing import NamedTuple

import torch
import triton

from warmroute_kernels.interface import Heads


class Tile(NamedTuple):
    rows: int  # a row is one query head of one token
    tokens: int
    keys: int  # read in one turn of the loop
    warps: int
    stages: int
    programs: int  # for each KV head, that the card runs at once
    least_part: int  # keys; a shorter part would cost more to merge than it saves


class Tiles(NamedTuple):
    narrow: Tile  # for decodes, which are bound by memory
    wide: Tile  # for prefills and shared prefixes, which are bound by arithmetic


def padded_size(heads: Heads) -> int:
    return max(16, int(triton.next_power_of_2(heads.size)))


def choose_tiles(heads: Heads, value_bytes: int, quantized: bool, device: torch.device) -> Tiles:
    card = torch.cuda.get_device_properties(device)
    memory, key_bytes = card.shared_memory_per_multiprocessor, padded_size(heads) * value_bytes
    slim, roomy = key_bytes <= 256 and value_bytes == 2, memory >= 160 << 10
    if quantized:  # codes are widened in registers, which leaves fewer for the tile
        slim, roomy = False, False
    group_rows = int(triton.next_power_of_2(heads.group))

    # Triton shares the stages between a page's number and the page, so 5 keeps two loads ahead.
    rows, keys = max(16, group_rows), min(64, max(16, (16384 if roomy else 8192) // key_bytes))
    resident = 2  # programs on a multiprocessor, by their registers
    programs = max(1, resident * card.multi_processor_count // heads.kv)
    narrow = Tile(rows, rows // heads.group, keys, 4 if rows <= 32 else 8, 5, programs, 128)

    rows = max(128 if slim else 64 if key_bytes <= 512 else 32, group_rows)
    # Before Hopper, operands pass through registers, and 64 keys would spill.
    keys = 64 if slim and card.major >= 9 else 32 if key_bytes <= 512 else 16
    programs = max(1, card.multi_processor_count // heads.kv)
    wide = Tile(rows, rows // heads.group, keys, 8, 5 if roomy or slim else 3, programs, 256)
    return Tiles(narrow, wide)
