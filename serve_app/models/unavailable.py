"""An extra model that a gateway cannot serve. The others are served without it."""

from typing import NamedTuple


class UnavailableModel(NamedTuple):
    names: tuple[str, ...]  # its served names
    reason: str  # for the operator
