"""Translates a request's reasoning effort into the variables that a chat template reads."""

from collections.abc import Callable
from typing import Any

from replica.errors import RequestError

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
AUTO = "auto"  # on, at the template's own level


class EffortControls:
    def __init__(self, render: Callable[..., str], source: str) -> None:
        """`render` is a probe that takes the template's variables, and `source` its text."""
        self._switches = [
            name
            for name in ("enable_thinking", "thinking")
            if render(**{name: True}) != render(**{name: False})
        ]
        if "utmost" in render(reasoning_effort="utmost"):  # it shows any word, as gpt-oss's does
            self._levels = ["low", "medium", "high"]
        else:
            named = (e for e in EFFORTS if f'"{e}"' in source or f"'{e}'" in source)
            takes = "reasoning_effort" in source
            self._levels = [e for e in named if takes and render(reasoning_effort=e)]
        self._is_off_by_default = "none" in self._levels and render() == render(
            reasoning_effort="none"
        )

    def variables(self, effort: str | None) -> dict[str, Any]:
        """A level that the template lacks becomes its nearest, and of two the higher."""
        if effort is None:
            return {}
        if effort == AUTO:
            return (
                self.variables("medium")
                if self._is_off_by_default
                else dict.fromkeys(self._switches, True)
            )
        if effort not in EFFORTS:
            reason = f"must be {AUTO} or one of {', '.join(EFFORTS)}, not {effort!r:.40}"
            raise RequestError(f"reasoning_effort {reason}.", "reasoning_effort")
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        levels = [level for level in reversed(self._levels) if level != "none" or effort == "none"]
        if levels:
            variables["reasoning_effort"] = min(
                levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort))
            )
        return variables
