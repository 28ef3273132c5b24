"""Streaming parsers: generators over one shared buffer, which yield when they need more text."""
