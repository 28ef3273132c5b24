"""Lowers the kernels' LLVM IR to an Apple M1's instructions. test_cpu_targets.py runs this."""

import re

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from numba.core.codegen import CPUCodeLibrary

from replica.worker.runner import Worker
from tests.support.engines import spec_of
from tests.support.models import save_model
from warmroute_kernels.cpu import int8_tile

TRIPLE = "arm64-apple-darwin"


def assembly(source):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(cpu="apple-m1", opt=3)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    return machine.emit_assembly(module)


def test_the_integer_tile_uses_the_dot_product_instruction(monkeypatch):
    """It is emitted on its own, because Numba would go on to compile it for this processor."""
    monkeypatch.setattr(int8_tile, "BYTE_DOT", "sdot")
    size, words, floats = ir.IntType(64), ir.IntType(32).as_pointer(), ir.FloatType().as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [size, words, floats, words, words, floats, size])
    function = ir.Function(ir.Module(), kind, "tile")
    builder, (groups, *a, b, out, stride) = (
        ir.IRBuilder(function.append_basic_block()),
        function.args,
    )
    int8_tile._emit_tile(builder, 4, groups, a, b, (out, stride))
    builder.ret_void()
    assert assembly(str(function.module)).count("sdot.4s") >= 16


def test_every_kernel_becomes_neon_code(tmp_path, monkeypatch):
    sources, add = [], CPUCodeLibrary.add_llvm_module

    def record(library, module):
        sources.append((library.name, str(module)))  # before anything is done for this processor
        add(library, module)

    monkeypatch.setattr(CPUCodeLibrary, "add_llvm_module", record)
    Worker(spec_of(save_model(tmp_path, "qwen3", torch.bfloat16)))  # its warm-up compiles them

    code = {}
    for name, source in sources:
        name = re.sub(r"_[0-9a-f]{12}$", "", name)  # the version of an entry point
        code[name] = code.get(name, "") + assembly(source)

    for name in "matmul", "_sweep", "_norm", "exp":
        assert "fmla.4s" in code[name]
    assert "fcvtl" in code["_sweep"], "float16 should be widened by an instruction"
    assert "fcvtn" in code["rope_write"], "and narrowed by one"
