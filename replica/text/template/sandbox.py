"""Shortcuts for Jinja's sandbox, whose checks take most of the time to render a long chat.

Each gives what the sandbox would, so a template can do no more and no less than without them.
"""

from collections.abc import Callable
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils import chat_template_utils

_DICT_ATTRIBUTES = frozenset(dir(dict))
_DATA = frozenset({str, int, bool, dict, list, type(None)})
_MAX_ALLOWED = 1024  # a template can make up the names of a namespace's attributes


@lru_cache
def speed_up(source: str) -> None:
    """Add the shortcuts to the compiled template that transformers keeps for this source."""
    # The name is private. Without it, a template is only slower.
    if compiled := getattr(chat_template_utils, "_compile_jinja_template", None):
        add_shortcuts(compiled(source).environment)


def add_shortcuts(sandbox: SandboxedEnvironment) -> None:
    checked_getattr, checked_call = sandbox.getattr, sandbox.call
    allowed = set[tuple[type, str]]()  # the sandbox goes by an attribute's name and owner's type

    def get_attribute(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else sandbox.undefined(obj=owner, name=name)
        if (kind, name) in allowed:
            value = getattr(owner, name, ...)
            if type(value) in _DATA or _is_plain_method(value):
                return value
            return checked_getattr(owner, name)
        value = checked_getattr(owner, name)
        if len(allowed) < _MAX_ALLOWED and sandbox.is_safe_attribute(owner, name, value):
            allowed.add((kind, name))
        return value

    def call(context: Context, function: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if not _is_plain_method(function):
            return checked_call(context, function, *given, **named)
        named.pop("_loop_vars", None)
        named.pop("_block_vars", None)
        return function(*given, **named)

    vars(sandbox).update(getattr=get_attribute, call=call)


def _is_plain_method(value: Any) -> bool:
    """The sandbox wraps `str.format` and `str.format_map`, which can reach attributes."""
    return (
        type(value) is BuiltinMethodType
        and type(value.__self__) in (str, dict)
        and not value.__name__.startswith("format")
    )
