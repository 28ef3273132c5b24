"""The edge: the Serve application, its HTTP routes and the CLI. `build_app` is its public name."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serve_app.app import build_app

__all__ = ["build_app"]


def __getattr__(name: str) -> Any:
    # On demand, because the launcher must set Ray's environment before Ray is imported.
    if name == "build_app":
        from serve_app.app import build_app

        return build_app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
