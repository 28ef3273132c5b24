"""Scheduling and cache bookkeeping, with no tensors, text, threads or I/O."""
