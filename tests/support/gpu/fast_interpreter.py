"""Leaves out work that decides nothing, which is most of the time of Triton's interpreter."""

import inspect
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_builder as builder
from triton.runtime.interpreter import interpreter_semantic as semantic

# An operator's instructions, for signed integers and for floats.
_INSTRUCTIONS = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "floordiv": ("sdiv", None),
    "mod": ("srem", None),
    "and": ("and", None),
    "lt": ("icmpSLT", "fcmpOLT"),
    "gt": ("icmpSGT", "fcmpOGT"),
    "ge": ("icmpSGE", "fcmpOGE"),
}
_block_types = {}


def _block_type(element, shape):
    if (key := (element.name, *shape)) not in _block_types:
        _block_types[key] = tl.block_type(element, list(shape))
    return _block_types[key]


def _quick_operator(name, for_ints, for_floats):
    """An operator that goes straight to its instruction, where Triton would convert no tensor.

    Triton runs the first use with each pair of types, or of a type and a constant, and checks it.
    """
    usual, shortcuts = getattr(tl.tensor, name), {}

    def shortcut(kind, other, result):
        instruction = {"int32": for_ints, "int64": for_ints, "fp32": for_floats}.get(kind.name)
        is_tensor = isinstance(other, tl.tensor)
        if kind.is_ptr() and name == "__add__":
            constant = None if is_tensor else semantic.to_tensor(other).handle
            is_signed = (other if is_tensor else constant).dtype.is_int_signed()
            return is_signed and (builder.create_addptr, constant, kind)
        if kind.name == "int1" and name == "__and__":
            instruction = "and"
        same = other.dtype == kind if is_tensor else type(other) is int or kind.is_floating()
        if not (instruction and same):
            return None
        constant = None if is_tensor else semantic.scalar_constant(other, kind).handle
        return getattr(builder, f"create_{instruction}"), constant, result.dtype

    def operator(x, other):
        other = other.value if isinstance(other, tl.constexpr) else other
        is_tensor = isinstance(other, tl.tensor)
        key = x.dtype.name, other.dtype.name if is_tensor else repr(other)
        if not (found := shortcuts.get(key)):
            result = usual(x, other, _semantic=semantic)
            if key not in shortcuts:
                shortcuts[key] = shortcut(x.dtype, other, result)
            return result
        instruction, constant, kind = found
        handle = instruction(x.handle, other.handle if is_tensor else constant)  # NumPy broadcasts
        is_block = x.shape or (is_tensor and other.shape)
        return tl.tensor(handle, _block_type(kind, handle.data.shape) if is_block else kind)

    return operator


_QUICK_OPERATORS = {
    f"__{name}__": _quick_operator(f"__{name}__", *both) for name, both in _INSTRUCTIONS.items()
}


@cache
def _builtins_of(owner):
    return [name for name, member in inspect.getmembers(owner) if tl.core.is_builtin(member)]


@contextmanager
def faster_interpreter():
    np_dtype, np_dtypes = interpreter._get_np_dtype, {}

    def cached_np_dtype(kind):
        if (name := kind.scalar.name) not in np_dtypes:
            np_dtypes[name] = np_dtype(kind.scalar)
        return np_dtypes[name]

    init, broadcast, fields = tl.tensor.__init__, semantic.broadcast_impl_value, {}

    def cached_init(tensor, handle, kind):
        if (known := vars(kind).get("tensor_fields")) is None:
            if (key := (kind.scalar.name, *getattr(kind, "shape", ()))) not in fields:
                init(tensor, handle, kind)
                fields[key] = dict(vars(tensor))
            known = kind.tensor_fields = fields[key]
        tensor.__dict__ = known | {"handle": handle}

    def quick_broadcast(*pair):
        shapes = [x.handle.data.shape if x.type.is_block() else () for x in pair]
        if shapes[0] == shapes[1] or not all(shapes):
            return pair if shapes[0] == shapes[1] else broadcast(*pair)
        shape = list(np.broadcast_shapes(*shapes))
        return [
            tl.tensor(builder.create_broadcast(x.handle, shape), _block_type(x.dtype, shape))
            for x in pair
        ]

    patch_tensor = interpreter._patch_lang_tensor

    def patch_operators(tensor, scope):
        patch_tensor(tensor, scope)
        for name, operator in _QUICK_OPERATORS.items():
            scope.set_attr(tensor, name, operator)
        # Triton calls int() on a one-element array, which NumPy 2.4 rejects.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # It computes overflow checks, and then asserts them only in debug mode.
    listing = {"getmembers": lambda owner: [(n, getattr(owner, n)) for n in _builtins_of(owner)]}
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        patch.object(interpreter, "_get_np_dtype", cached_np_dtype),
        patch.object(interpreter, "_patch_lang_tensor", patch_operators),
        patch.object(tl.tensor, "__init__", cached_init),
        patch.object(semantic, "broadcast_impl_value", quick_broadcast),
        patch.object(interpreter, "inspect", SimpleNamespace(**vars(inspect) | listing)),
        patch.multiple(builder, options=options, get_block_ty=_block_type),
        patch.object(
            tl.block_type, "with_element_ty", lambda self, to: _block_type(to, self.shape)
        ),
    ):
        yield
