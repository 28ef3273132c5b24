"""Compiles the Numba kernels for any processor without running them, and finds their loops.

Numba reads its target once, at import, so `assembly_for` runs this file in a child process.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from typing import NamedTuple
from unittest.mock import patch

from tests.support.children import ROOT


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str


def assembly_for(target):
    """Return the assembly of each kernel's operations, with LLVM's comments."""
    with tempfile.TemporaryDirectory() as cache:  # a cache hit would have no IR to print
        env = {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features}
        command = [sys.executable, "-m", __name__, target.triple]
        output = subprocess.check_output(
            command, cwd=ROOT, env=os.environ | env | {"NUMBA_CACHE_DIR": cache}
        )
    return json.loads(output)


def inner_loops(assembly):
    """The instructions of each innermost loop, found from LLVM's comments."""
    blocks, innermost = defaultdict(list), []
    for block in re.split(r"\n(?=\S+:|(?:#|//) %bb\.\d+:)", assembly):
        if "This Inner Loop Header" in block:
            innermost.append(header := block.partition(":")[0].removeprefix(".L"))
        elif member := re.search(r"in Loop: Header=(\w+)", block):
            header = member[1]
        else:
            continue
        blocks[header] += re.findall(r"^\t([a-z].*)", block, re.M)
    return [blocks[header] for header in innermost]


def _call_every_kernel():
    """Call every operation with every weight and KV dtype. Yield a name after each kernel."""
    import numpy as np
    import torch

    from benchmarks.batches import batch_of
    from warmroute_kernels.cpu.kernels import CpuKernels
    from warmroute_kernels.interface import AWQWeight, Heads

    heads, x = Heads(1, 1, 64), np.zeros((1, 192), np.float32)
    plain, weight = CpuKernels(heads, torch.float32, 1), torch.zeros(32, 192)
    for name in "bfloat16", "float16", "float32":
        plain.linear(x, plain.pack(weight.to(getattr(torch, name))))
        yield f"matmul {name}"
    groups = torch.zeros(32, 3)
    plain.linear(x, plain.pack(AWQWeight(weight.byte(), groups.byte(), groups.half())))
    yield "matmul awq"
    quantized = CpuKernels(heads, torch.float32, 1, quantized=True)
    quantized.linear(x, quantized.pack(weight))
    yield "matmul int8"
    plan = plain.plan(batch_of([(0, 1)], np.zeros((1, 1))))
    for name in "float16", "float32", "int8", "int4":
        kernels = CpuKernels(heads, getattr(torch, name), 1)
        kernels.attend(x, kernels.new_cache(1)[0], plan, 0)
        yield f"attention {name}"
    for dtype in torch.float16, torch.int4:
        kernels = CpuKernels(heads, dtype, 1)
        kernels.rope_write(x, x, kernels.new_cache(1)[0], plan)
    plain.add_norm(x, x, x[0], 1e-5)
    plain.norm_heads(x, x[:, :64], 1e-5)
    plain.silu_mul(x)
    plain.draw(torch.from_numpy(x), np.ones((1, 6)))
    yield "rowwise"


def _compile(triple):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple  # before Numba asks
    from warmroute_kernels.cpu import graph

    pending, compiled, assembly = [], graph._compiled, {}

    def compile_and_collect(*arguments):
        pending.append(compiled(*arguments)._library)
        return compiled(*arguments)

    with patch.object(graph, "_compiled", compile_and_collect), patch.object(graph.CpuGraph, "run"):
        for kernel in _call_every_kernel():
            pending[0].codegen._tm.set_asm_verbosity(True)
            assembly[kernel] = [library.get_asm_str() for library in dict.fromkeys(pending)]
            pending.clear()
    return assembly


if __name__ == "__main__":
    print(json.dumps(_compile(sys.argv[1])))
