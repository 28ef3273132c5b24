"""Replays a trace through the real router, scheduler, cache and autoscaler, in simulated time."""
