"""Gives sequences their memory: a manager for each kind of cache that a model may have."""
