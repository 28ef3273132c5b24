"""What a check returns, and its result as text and as JSON."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

_LINE_LENGTH = 100  # ruff's, so that the pasted table needs no reformatting


class Figure(NamedTuple):
    """One measured number, and its target if it has one."""

    name: str  # in JSON, with its unit
    value: float | None  # None if it could not be measured
    text: str  # with a format field for the value
    min: float | None = None  # the target's bounds. Missing them does not fail the check.
    max: float | None = None

    def __str__(self) -> str:
        text = self.text.format(self.value)
        for word, bound in ("least", self.min), ("most", self.max):
            if bound is not None and self.value is not None:
                shown = f"{bound:.0%}" if "%}" in self.text else f"{bound:g}"
                text += f" (target at {word} {shown})"
        return text


class Candidate(NamedTuple):
    """A tile shape that the sweep has timed, as Python source for a row of `tiles.py`."""

    table: str
    case: str
    shape: str
    present: bool  # whether it is the shape in use
    time_us: float


class Skipped(Exception):
    """The check cannot run on this GPU. It does not count as a failure."""


Check: TypeAlias = Callable[[], list[Figure] | Candidate | None]  # raises on a mismatch
Checks: TypeAlias = Iterator[tuple[str, Check]]  # with names. Listing must not touch the GPU.


@dataclass
class Result:
    """The outcome of one check. Its fields are the keys of the JSON line."""

    part: str
    name: str
    status: Literal["ok", "failed", "skipped"] = "ok"
    cause: str | None = None  # of a failure or a skip
    seconds: float = 0.0
    figures: list[Figure] = field(default_factory=list)
    candidate: Candidate | None = None
    trace: str | None = None  # where its profile was saved

    def __str__(self) -> str:
        if self.status != "ok":
            status = "FAILED" if self.status == "failed" else "skipped"
            return f"{self.name}: {status}: {self.cause}"
        return f"{self.name}: {', '.join(map(str, self.figures)) or 'ok'}"

    def as_json(self) -> dict[str, Any]:
        figures, targets = {}, {}
        for name, value, _, low, high in self.figures:
            figures[name] = value if value is not None and math.isfinite(value) else None
            if target := {key: n for key, n in (("min", low), ("max", high)) if n is not None}:
                targets[name] = target
        candidate = self.candidate and self.candidate._asdict()
        return vars(self) | {"figures": figures, "targets": targets, "candidate": candidate}


def tile_tables(candidates: list[Candidate]) -> str:
    """Source to paste at the end of `tiles.py`, with the fastest shape for each case."""
    lines = []
    for table in dict.fromkeys(c.table for c in candidates):
        lines.append(f"{table} |= {{")
        for case in dict.fromkeys(c.case for c in candidates if c.table == table):
            timed = [c for c in candidates if c.case == case]
            best = min(timed, key=lambda c: c.time_us)
            before = "".join(f", against {c.time_us:.1f} before" for c in timed if c.present)
            lines.append(f"    # {best.time_us:.1f} µs{before}: the fastest of {len(timed)}")
            row = f"    {case}: {best.shape},"
            wrapped = f"    {case}: (\n        {best.shape}\n    ),"
            lines.append(row if len(row) <= _LINE_LENGTH else wrapped)
        lines.append("}")
    return "\n".join(lines)
