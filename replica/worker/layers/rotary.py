"""RoPE's table of cosines and sines."""

import torch

from replica.model_config.architecture import AttentionShape
from replica.worker.weights.loader import Loader
from warmroute_kernels.interface import Array


def rotations(load: Loader, shape: AttentionShape) -> Array:
    """A row for each position: its cosines, then its sines. A model's layers share it."""
    tables, rope = load.rope_tables, shape.rope
    if shape not in tables:
        if rope.frequencies:
            frequencies = torch.tensor(rope.frequencies)
        else:
            rotated = int(shape.head_size * rope.fraction)
            exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
            frequencies = 1 / rope.theta**exponents
        angles = torch.arange(load.spec.max_length)[:, None] * frequencies
        table = torch.cat([angles.cos(), angles.sin_()], 1).mul_(rope.scale)
        tables[shape] = load.kernels.from_torch(table)
    return tables[shape]
