"""Prints results that come one row at a time."""

from collections.abc import Iterable
from typing import TypeAlias

Row: TypeAlias = dict[str, float | str]


def print_rows(rows: Iterable[Row]) -> list[Row]:
    """Keys head the columns, and are printed again when they change. Return the rows."""
    printed: list[Row] = []
    for row in rows:
        if not printed or printed[-1].keys() != row.keys():
            print("  ".join(key.rjust(11) for key in row))
        print("  ".join(_cell(row[key]).rjust(max(11, len(key))) for key in row), flush=True)
        printed.append(row)
    return printed


def _cell(value: float | str) -> str:
    return f"{value:.{2 if value < 10 else 0}f}" if isinstance(value, float) else str(value)
