"""Replays a trace through the real router, scheduler, cache and scaling rule, on timed workers."""

from benchmarks.simulate.command import add_arguments, run

__all__ = ["add_arguments", "run"]
