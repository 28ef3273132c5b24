"""Packs a checkpoint as AutoAWQ does, by plain rounding. test_awq.py checks it against AutoAWQ."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import edit_json


def pack(codes):
    """[rows, outputs] to int32 [rows, outputs / 8]."""
    words = torch.zeros(len(codes), codes.shape[1] // 8, dtype=torch.int32)
    for nibble, column in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        words |= codes[:, column::8].int() << 4 * nibble
    return words


def quantize(weight, group):
    """Return the checkpoint's tensors, and the weight that they stand for."""
    groups = weight.float().T.unflatten(0, (-1, group))
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    scales = ((high - low).clamp(min=1e-4) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    tensors = {
        "qweight": pack(codes.flatten(0, 1)),
        "qzeros": pack(zeros[:, 0]),
        "scales": scales[:, 0],
    }
    return tensors, ((codes - zeros) * scales).flatten(0, 1).T


def save_awq(source, folder, group):
    """Return the AWQ model's folder, and that of a float32 model with the same weights."""
    packed, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            parts, plain[name] = quantize(tensor, group)
            packed |= {name.replace("weight", kind): part for kind, part in parts.items()}
        else:
            packed[name], plain[name] = tensor.half(), tensor.half().float()
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "version": "gemm",
        "zero_point": True,
    }
    changes = {
        "awq": {"dtype": "float16", "quantization_config": config},
        "plain": {"dtype": "float32"},
    }
    for (kind, change), tensors in zip(changes.items(), (packed, plain), strict=True):
        shutil.copytree(source, folder / kind, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(
            {n: t.contiguous() for n, t in tensors.items()}, folder / kind / "model.safetensors"
        )
        edit_json(folder / kind / "config.json", torch_dtype=change["dtype"], **change)
    return folder / "awq", folder / "plain"
