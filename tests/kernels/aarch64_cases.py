"""Lowers the kernels' LLVM IR to an Apple M1's instructions. test_cpu_targets.py runs this."""

import llvmlite.binding as llvm
import torch
from numba.core.codegen import CPUCodeLibrary

from replica.worker.runner import Worker
from tests.support.engines import spec_of
from tests.support.models import save_model

TRIPLE = "arm64-apple-darwin"


def test_every_kernel_becomes_neon_code(tmp_path, monkeypatch):
    sources, add = [], CPUCodeLibrary.add_llvm_module

    def record(library, module):
        sources.append((library.name, str(module)))  # before anything is done for this processor
        add(library, module)

    monkeypatch.setattr(CPUCodeLibrary, "add_llvm_module", record)
    Worker(spec_of(save_model(tmp_path, "qwen3", torch.bfloat16)))  # its warm-up compiles them

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu="apple-m1", opt=3)
    code = {}
    for name, source in sources:
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = TRIPLE, str(machine.target_data)
        code[name] = code.get(name, "") + machine.emit_assembly(module)

    for name in "_multiply_panels", "_attend_group", "_norm", "exp":
        assert "fmla.4s" in code[name]
    assert "fcvtl" in code["_attend_group"], "float16 should be widened by an instruction"
    assert "fcvt\th" in code["_rope_write"], "and narrowed by one"
