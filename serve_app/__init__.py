"""The gateway, the Serve application and the CLI. `build_app` is its public name."""

from importlib import metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serve_app.app import build_app

__all__ = ["build_app"]


def version() -> str:
    try:
        return metadata.version("warmroute")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "0"


def __getattr__(name: str) -> Any:
    # On demand, because the launcher must set Ray's environment before Ray is imported.
    if name == "build_app":
        from serve_app.app import build_app

        return build_app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
