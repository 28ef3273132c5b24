"""Tile shapes for each GPU. They are tables because autotuning would compile while serving.

A shape that `python -m benchmarks gpu --sweep` has measured comes first. Any other case follows
heuristics drawn from the compiler's output.
"""

from typing import NamedTuple

import torch
import triton

from warmroute_kernels.interface import Heads

MATMUL_KINDS = "narrow", "medium", "wide"
_MIN_SPLIT_KEYS = {"narrow": 128, "wide": 256}


class Tile(NamedTuple):
    """The attention kernel's launch configuration for one kind of task."""

    rows: int  # a row is one query head of one token
    tokens: int
    keys: int  # keys per loop iteration
    warps: int
    stages: int
    programs: int  # programs per KV head that the GPU runs at once
    min_split_keys: int  # a shorter KV split would cost more to merge than it saves


class Tiles(NamedTuple):
    narrow: Tile  # few rows: for decodes, which are memory-bound
    wide: Tile  # many rows: for prefills and shared prefixes, which are compute-bound


class AttentionCase(NamedTuple):
    """The key of the attention shape table."""

    kind: str  # narrow or wide
    card: tuple[int, int]  # compute capability major, and KiB of shared memory per SM
    group: int
    size: int  # head dim, padded to a power of two
    value_bytes: int
    quantized: bool


class AttentionShape(NamedTuple):
    """The tunable fields of a `Tile`."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs per SM


class MatmulCase(NamedTuple):
    """The key of the matmul shape table."""

    kind: str  # narrow, medium or wide, by the number of tokens
    card: tuple[int, int]
    weight_bits: int
    input_bytes: int  # 1 if the activations are quantized


class MatmulShape(NamedTuple):
    rows: int  # tokens
    columns: int  # outputs
    depth: int  # inputs per loop iteration
    warps: int
    stages: int
    resident: int  # programs per SM


class DeltaCase(NamedTuple):
    """The key of the delta rule's shape table."""

    card: tuple[int, int]
    dtype: str  # of the activations


class DeltaShape(NamedTuple):
    chunk: int  # tokens
    recur_warps: int
    solve_warps: int
    scan_warps: int
    scan_stages: int


def padded_size(heads: Heads) -> int:
    return max(16, int(triton.next_power_of_2(heads.size)))


def gpu_key(device: torch.device) -> tuple[int, int]:
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.shared_memory_per_multiprocessor >> 10


def choose_tiles(heads: Heads, value_bytes: int, quantized: bool, device: torch.device) -> Tiles:
    def choose(kind: str) -> Tile:
        card, size = gpu_key(device), padded_size(heads)
        case = AttentionCase(kind, card, heads.group, size, value_bytes, quantized)
        return make_tile(kind, attention_shape(case), heads, device)

    return Tiles(narrow=choose("narrow"), wide=choose("wide"))


def make_tile(kind: str, shape: AttentionShape, heads: Heads, device: torch.device) -> Tile:
    rows, keys, warps, stages, resident = shape
    num_sms = torch.cuda.get_device_properties(device).multi_processor_count
    programs = max(1, resident * num_sms // heads.kv)
    return Tile(rows, rows // heads.group, keys, warps, stages, programs, _MIN_SPLIT_KEYS[kind])


def attention_shape(case: AttentionCase) -> AttentionShape:
    if case in MEASURED_ATTENTION:
        return MEASURED_ATTENTION[case]
    major, shared_kib = case.card
    key_bytes = case.size * case.value_bytes
    small_keys = key_bytes <= 256 and case.value_bytes == 2
    large_smem = shared_kib >= 160
    if case.quantized:  # dequantizing takes registers, which leaves fewer for the tile
        small_keys, large_smem = False, False
    group_rows = int(triton.next_power_of_2(case.group))

    if case.kind == "narrow":
        rows = max(16, group_rows)
        keys = min(64, max(16, (16384 if large_smem else 8192) // key_bytes))
        # Triton divides the stages between the page table load and the KV load that depends on it,
        # so 5 stages keep two KV loads in flight.
        return AttentionShape(rows, keys, warps=4 if rows <= 32 else 8, stages=5, resident=2)

    rows = max(128 if small_keys else 64 if key_bytes <= 512 else 32, group_rows)
    # Before Hopper, operands pass through registers, and 64 keys would spill.
    keys = 64 if small_keys and major >= 9 else 32 if key_bytes <= 512 else 16
    if major >= 9 and large_smem and case.value_bytes == 2:  # where heads of 512 have room for 32
        keys = max(keys, 32)
    stages = 5 if large_smem or small_keys else 3
    return AttentionShape(rows, keys, warps=8, stages=stages, resident=1)


def matmul_kind(tokens: int) -> str:
    return "narrow" if tokens <= 16 else "medium" if tokens <= 128 else "wide"


def matmul_shape(case: MatmulCase) -> MatmulShape:
    if case in MEASURED_MATMUL:
        return MEASURED_MATMUL[case]
    major, shared_kib = case.card
    if case.input_bytes == 4:  # float32 has no tensor cores
        return MatmulShape(16 if case.kind == "narrow" else 32, 64, 32, 4, 2, resident=4)
    stages = 4 if shared_kib >= 160 else 3
    if case.kind == "narrow":  # memory-bound: each row's load is at least a cache line
        depth = 256 if case.weight_bits == 4 else 128
        return MatmulShape(16, 64, depth, 4, stages, resident=3)
    if case.kind == "medium":
        depth = 64 if case.weight_bits == 16 else 128
        return MatmulShape(64, 64, depth, 4, stages, resident=2)
    if case.input_bytes == 1:  # it holds a block's sums beside the totals
        return MatmulShape(128 if major >= 9 else 64, 128, 128, 8, stages, resident=1)
    return MatmulShape(128, 256 if major >= 9 else 128, 64, 8, stages, resident=1)


def delta_case(dtype: torch.dtype, device: torch.device) -> DeltaCase:
    return DeltaCase(gpu_key(device), str(dtype).removeprefix("torch."))


def delta_shape(case: DeltaCase) -> DeltaShape:
    if case in MEASURED_DELTA:
        return MEASURED_DELTA[case]
    if case.dtype == "float32":  # with no tensor cores, a longer chunk only adds work
        return DeltaShape(16, recur_warps=4, solve_warps=4, scan_warps=8, scan_stages=1)
    # Where operands pass through registers, as float16's do to be converted, 64 would spill.
    chunk = 64 if case.card[0] >= 9 and case.dtype == "bfloat16" else 32
    return DeltaShape(chunk, recur_warps=4, solve_warps=4, scan_warps=4, scan_stages=2)


# Paste what the sweep prints below these lines.
MEASURED_ATTENTION: dict[AttentionCase, AttentionShape] = {}
MEASURED_MATMUL: dict[MatmulCase, MatmulShape] = {}
MEASURED_DELTA: dict[DeltaCase, DeltaShape] = {}
