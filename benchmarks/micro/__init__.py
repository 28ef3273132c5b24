"""Benchmarks of one component on a CPU, in this process and with no server."""
