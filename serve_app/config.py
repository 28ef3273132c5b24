"""Reads settings from a Serve config's `args`, or from flags."""

from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from pydantic import TypeAdapter, ValidationError

from replica.errors import SetupError
from replica.settings import Settings


def parse_settings(args: Mapping[str, Any]) -> Settings:
    known = [setting.name for setting in fields(Settings)]
    for key in args:
        if key not in known:
            hints = [f" (did you mean {name}?)" for name in get_close_matches(str(key), known, 1)]
            raise SetupError(f"unknown setting {key}{''.join(hints)}")
    try:
        return TypeAdapter(Settings).validate_python(dict(args))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        raise SetupError(": ".join([*map(str, error["loc"][:1]), problem])) from None
