"""Checks Triton kernels with no GPU. This patches Triton's private API, so it is for tests only."""

import itertools
import os
import re
import subprocess
from collections import Counter, defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from tests.support.gpu.fast_interpreter import faster_interpreter

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def on_cards(*cases):
    """From pairs of a case and the card to compile it for, if any, to cases that end in a card.

    Compiling is slow, so only EVERY_CARD=1 gives every case on every card.
    """
    cards = SHARED_MEMORY if os.environ.get("EVERY_CARD") else None
    return [(*case, arch) for case, own in cases for arch in cards or [own] if arch]


def _gpu_arithmetic():
    """Patch the interpreter's casts, dot and binary operations, which treat bfloat16 as raw bits.

    It also makes `/` multiply by a reciprocal, as a GPU does, and adds two PTX instructions.
    """
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def upcast(x):
        if not x.dtype.scalar.is_bf16():
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def convert(x, to):
        if not to.scalar.is_bf16():
            return cast(upcast(x), to)
        rounded = torch.tensor(upcast(x).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def arithmetic(a, b, op):
        out = binary(upcast(a), upcast(b), op)
        return convert(out, a.dtype) if a.dtype.is_bf16() and out.data.dtype != bool else out

    def assembly(code, constraints, operands, types, is_pure, pack):
        kind, (a, b, c) = operands[0].dtype.scalar, (upcast(x).data for x in operands)
        if match := re.fullmatch(r"lop3\.b32 \$0, \$1, \$2, \$3, (0x..);", code):
            result = np.zeros_like(a)
            for case in (case for case in range(8) if int(match[1], 16) >> case & 1):
                result |= (
                    (a if case & 4 else ~a) & (b if case & 2 else ~b) & (c if case & 1 else ~c)
                )
            return SimpleNamespace(get_result=lambda _: TensorHandle(result, kind))
        assert (code, pack) == (f"fma.rn.{kind.name.replace('fp', 'f')}x2 $0, $1, $2, $3;", 2)
        exact = TensorHandle(a.astype(np.float32) * b + c, tl.float32)
        return SimpleNamespace(get_result=lambda _: convert(exact, kind))

    return patch.multiple(
        builder,
        create=True,
        create_inline_asm=assembly,
        cast_impl=convert,
        binary_op=arithmetic,
        create_fdiv=lambda a, b: arithmetic(a, b, lambda x, y: x * np.reciprocal(y)),
        get_bf16=lambda x: convert(builder.get_fp32(x), tl.bfloat16),
        create_dot=lambda a, b, *rest: dot(upcast(a), upcast(b), *rest),
    )


@contextmanager
def checked_interpreter(on_access=lambda base, offsets, width, writes: None):
    """Bounds-check loads and stores. Yield the bytes loaded, by each argument's data_ptr()."""
    convert = interpreter._implicit_cvt
    load, store = builder.create_masked_load, builder.create_masked_store
    spans, loaded, tags = {}, Counter(), itertools.cycle(range(1, 128))

    patched = set()

    def call(function, *args, **kwargs):
        """Patch `tl` once per launch. Triton does it on every call, which dominates its time."""
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    def tag(argument):
        """Tag a pointer's top byte with the argument that it came from."""
        value = convert(argument)
        patched.clear()  # a launch begins
        if isinstance(argument, torch.Tensor):
            last = sum((n - 1) * s for n, s in zip(argument.shape, argument.stride(), strict=True))
            spans[key := next(tags)] = argument.data_ptr(), (last + 1) * argument.element_size()
            value.handle.data += np.uint64(key << 56)
        return value

    def check(pointers, mask, writes):
        key = (int(pointers.data.flat[0]) + (1 << 55)) >> 56
        (base, size), width = spans[key], max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        untagged = pointers.data - np.uint64(key << 56)
        offsets = (
            untagged[np.broadcast_to(mask.data, untagged.shape).astype(bool)].astype(np.int64)
            - base
        )
        if offsets.size and (offsets.min() < 0 or offsets.max() + width > size):
            raise IndexError(
                f"access to bytes {offsets.min()} to {offsets.max() + width} of {size}"
            )
        on_access(base, offsets, width, writes)
        return TensorHandle(untagged, pointers.dtype), base, offsets.size * width

    def checked_load(pointers, mask, other, *rest):
        pointers, base, count = check(pointers, mask, writes=False)
        loaded[base] += count
        if other is None:  # Masked lanes are undefined. All ones read as NaN or -1.
            dtype = interpreter._get_np_dtype(element := pointers.get_element_ty())
            ones = np.full(pointers.data.shape, -1, f"i{dtype.itemsize}")
            other = TensorHandle(ones.view(dtype), element)
        return load(pointers, mask, other, *rest)

    def checked_store(pointers, value, mask, *rest):
        return store(check(pointers, mask, writes=True)[0], value, mask, *rest)

    with (
        _gpu_arithmetic(),
        faster_interpreter(),
        np.errstate(all="ignore"),  # rows of padding hold anything
        patch.object(interpreter.InterpretedFunction, "__call__", call),
        patch.object(interpreter, "_implicit_cvt", tag),
        patch.multiple(builder, create_masked_load=checked_load, create_masked_store=checked_store),
    ):
        yield loaded


@contextmanager
def programs_by_byte(tensor):
    """In `checked_interpreter`, yield the programs that load or store at each of its offsets."""
    programs = defaultdict(set)

    def noting(access, mask_index):
        def noted(*arguments):
            pointers, mask = arguments[0].data, arguments[mask_index].data
            addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)] % (1 << 56)
            offsets = addresses.astype(np.int64) - tensor.data_ptr()
            for offset in offsets[(offsets >= 0) & (offsets < tensor.nbytes)].tolist():
                programs[offset].add(builder.grid_idx)
            return access(*arguments)

        return noted

    load, store = noting(builder.create_masked_load, 1), noting(builder.create_masked_store, 2)
    with patch.multiple(builder, create_masked_load=load, create_masked_store=store):
        yield programs


@contextmanager
def compile_only(arch):
    """Compile each launch for sm_<arch> instead of running it. Yield the kernels by hash."""
    kernels, run = {}, triton.JITFunction.run
    # Kernels are cached per device, so each architecture poses as a device of its own.
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )

    def compile_launch(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        return kernels.setdefault(kernel.hash, kernel)

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", compile_launch),
        patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="1"),  # which only takes time
    ):
        yield kernels


def check_resources(kernel, arch, tuned=True, load_bits=128):
    """Assert that a compiled kernel fits the GPU and divides exactly.

    A `tuned` kernel must not spill, and a tuned one that multiplies matrices must use tensor
    cores and wide asynchronous loads.
    """
    tool, cubin = triton.knobs.nvidia.cuobjdump.path, kernel.metadata_group[f"{kernel.name}.cubin"]
    text = subprocess.check_output(
        [tool, "-res-usage", cubin], text=True, stderr=subprocess.DEVNULL
    )
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    print(f"sm_{arch} {kernel.name}: {registers} registers, {kernel.metadata.shared} bytes shared")
    # Triton checks these only when it loads a kernel onto a device.
    assert kernel.metadata.shared <= SHARED_MEMORY[arch]
    assert registers * 32 * kernel.metadata.num_warps <= 65536
    inexact = re.findall(r"\b(?:div|rcp)\.(?:full|approx)\S*", ptx := kernel.asm["ptx"])
    assert not inexact, f"{kernel.name} divides with {inexact[0]}: use tl.div_rn"
    assert not (tuned and spilled), f"{kernel.name} spills {spilled} bytes"
    if tuned and kernel.name in ("attend", "multiply", "solve", "scan", "shrink", "expand"):
        assert re.search(r"\b(wgmma\.mma_async|mma\.sync)\b", ptx), "no tensor cores"
    if tuned and kernel.name in ("recur", "short_conv"):
        assert "st.global.b32" not in ptx, "a state is stored a float at a time"
    if tuned and kernel.name == "recur":  # it needs several programs on an SM, to keep memory busy
        assert registers <= 128
    if tuned and kernel.name in ("attend", "multiply", "scan", "shrink"):
        sizes = re.findall(r"cp\.async\.c[ag]\.shared\.global .*\], (0x\w+)", ptx)
        assert any(8 * int(size, 16) >= load_bits for size in sizes), "no wide asynchronous loads"
    if tuned and kernel.name == "expand":
        assert not re.search(r"(ld|st)\.global\.b16", ptx), "values are moved one at a time"
    if tuned and kernel.name == "multiply":
        assert "ttg.local_alloc %" not in kernel.asm["ttgir"], "operands are stored and read again"
