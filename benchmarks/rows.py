"""Prints results that come one row at a time."""

from collections.abc import Iterable, Mapping


def print_rows(rows: Iterable[Mapping[str, float | str]]) -> None:
    """Keys head the columns, and are printed again when they change."""
    keys: list[str] = []
    for row in rows:
        if keys != [*row]:
            keys = [*row]
            print("  ".join(key.rjust(11) for key in row))
        print("  ".join(_cell(row[key]).rjust(max(11, len(key))) for key in keys), flush=True)


def _cell(value: float | str) -> str:
    return f"{value:.{2 if value < 10 else 0}f}" if isinstance(value, float) else str(value)
