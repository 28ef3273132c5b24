"""Drives OpenAI-compatible servers with the same requests, in turns."""

from benchmarks.load.command import add_arguments, run

__all__ = ["add_arguments", "run"]
