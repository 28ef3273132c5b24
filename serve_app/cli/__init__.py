"""The `warmroute` command: `serve`, `status` and `cache`."""

from serve_app.cli.commands import main

__all__ = ["main"]
