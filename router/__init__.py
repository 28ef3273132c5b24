"""Prefix-aware request routing and autoscaling. `PrefixRouter` is the public class."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from router.adapter import PrefixRouter

__all__ = ["PrefixRouter"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that the ranking can be used without Ray.
    if name == "PrefixRouter":
        from router.adapter import PrefixRouter

        return PrefixRouter
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
