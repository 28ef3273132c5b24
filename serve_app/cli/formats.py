"""Tables and sizes, as the commands print them."""

from collections.abc import Sequence

_UNITS = "B", "kB", "MB", "GB", "TB"


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def format_bytes(count: int) -> str:
    """In powers of 1,000, as `kv_store_gb` is."""
    power = min(len(_UNITS) - 1, (len(str(count)) - 1) // 3)
    return f"{round(count / 1000**power, 1):g} {_UNITS[power]}"
