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
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

from tests.support.children import ROOT


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str


def assembly_for(target, kernels):
    """Return the assembly of each named kernel's operations, with LLVM's comments."""
    with tempfile.TemporaryDirectory() as cache:  # a cache hit would have no IR to print
        env = {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features}
        command = [sys.executable, "-m", __name__, target.triple, *kernels]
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


def _call_kernel(operation, kind=""):
    """`kind` is the type of the weights or of the KV cache, or a bfloat16 instruction."""
    import numpy as np
    import torch

    from benchmarks.batches import batch_of
    from warmroute_kernels.cpu.arithmetic import INSTRUCTIONS
    from warmroute_kernels.cpu.kernels import CpuKernels
    from warmroute_kernels.cpu.simd.bfloat16 import Dot
    from warmroute_kernels.interface import Heads, StateTables
    from warmroute_kernels.lora import LoraConfig, LoraLayer
    from warmroute_kernels.state_layout import DeltaHeads, LayerState
    from warmroute_kernels.weights import QuantizedWeight

    dot = Dot(kind, emulated=False) if kind in INSTRUCTIONS else None
    dtype = getattr(torch, kind, torch.bfloat16)
    kernels = CpuKernels(Heads(1, 1, 64), dtype, 1, kind == "int8", dot)
    x, weight, groups = np.zeros((1, 192), np.float32), torch.zeros(32, 192), torch.zeros(32, 3)
    table = np.zeros((1, 1), np.int32)
    states = StateTables(table, table[0], table)
    plan = kernels.plan(replace(batch_of([(0, 1)], table), state_tables=states))
    state = LayerState(DeltaHeads(1, 1, 64, 64, 4), torch.zeros(1, 8192), 0)
    if kind == "quantized":
        kernels.linear(
            x, kernels.pack(QuantizedWeight("int4", weight.byte(), groups.half(), groups.byte()))
        )
    elif operation == "matmul":
        kernels.linear(x, kernels.pack(weight.to(dtype)))
    elif operation == "lora":
        slots = kernels.new_adapter_slots(
            LoraConfig([LoraLayer(192, (192,))], [[[8]]], 1, 1, dtype)
        )
        kernels.add_lora(x, x, slots, 0)
    elif operation == "attention":
        kernels.attend(x, kernels.new_cache(1)[0], plan, 0)
    elif operation == "write":
        kernels.rope_write(x, x, kernels.new_cache(1)[0], plan)
    elif operation == "delta_rule":
        kernels.delta_rule(x, x, x, state, plan)
    else:
        kernels.add_norm(x, x, x[0], 1e-5)
        kernels.norm_heads(x, x[:, :64], 1e-5)
        kernels.act_mul(x)
        kernels.gate(x, x)
        kernels.short_conv(x, x, state, plan)
        kernels.draw(torch.from_numpy(x), np.ones((1, 6)))


def _compile(triple, kernels):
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
        for kernel in kernels:
            _call_kernel(*kernel.split())
            pending[0].codegen._tm.set_asm_verbosity(True)
            assembly[kernel] = [library.get_asm_str() for library in dict.fromkeys(pending)]
            pending.clear()
    return assembly


if __name__ == "__main__":
    print(json.dumps(_compile(sys.argv[1], sys.argv[2:])))
