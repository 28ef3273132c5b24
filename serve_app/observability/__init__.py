"""Metrics, the request log, traces, the reasons for cache misses, and the live page."""
