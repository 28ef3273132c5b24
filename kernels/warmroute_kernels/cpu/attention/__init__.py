"""Paged attention, and the layouts of its KV pages."""
