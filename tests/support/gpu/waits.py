"""Finds the CUDA synchronizations in the worker's source, and removes one for a mutation test."""

import ast
import importlib
import inspect
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from tests.support.children import ROOT

_PACKAGES = {"replica/worker": ROOT, "warmroute_kernels/gpu": ROOT / "kernels"}
_CUDA_CALLS = "wait_stream", "wait_event", "record_stream", "synchronize", "query"
_OUR_CALLS = "wait_for_pages", "wait_for_transfers"


class Wait(NamedTuple):
    name: str  # "Class.method: call"
    path: Path
    module: str
    function: str
    call: ast.Call


@cache
def find_waits():
    waits = []
    for package, root in _PACKAGES.items():
        for path in sorted((root / package).rglob("*.py")):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            for function, call in _method_calls(ast.parse(path.read_text())):
                if call.func.attr in _CUDA_CALLS + _OUR_CALLS:
                    name = f"{function}: {call.func.attr}"
                    waits.append(Wait(name, path, module, function, call))
    return waits


@contextmanager
def removed(name):
    """Recompile a function with `True` in place of a wait, so a query says that all is done."""
    [wait] = (wait for wait in find_waits() if wait.name == name)

    class Remove(ast.NodeTransformer):
        def visit_Call(self, call):
            if _span(call) == _span(wait.call):
                return ast.copy_location(ast.Constant(True), call)
            return self.generic_visit(call)

    code = compile(Remove().visit(ast.parse(wait.path.read_text())), wait.path, "exec")
    for part in wait.function.split("."):
        [code] = (c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == part)
    function = inspect.unwrap(attrgetter(wait.function)(importlib.import_module(wait.module)))
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


def _method_calls(node, scope=()):
    """Yield each `x.y(...)` with the name of the outermost function that holds it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield from _method_calls(child, (*scope, child.name))
            continue
        function = ".".join([*scope, getattr(child, "name", "<body>")])
        for call in ast.walk(child):
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
                yield function, call


def _span(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
