"""Metrics, the request log, the reasons for cache misses, and the live page."""
