"""Benchmarks that send HTTP requests to a server: `load`, `repeat`, `gateway` and `accuracy`."""
