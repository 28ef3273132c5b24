"""The `warmroute` command: `serve` and `status`."""

from serve_app.cli.commands import main

__all__ = ["main"]
