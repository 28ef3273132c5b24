"""Speculative decoding: proposing draft tokens."""
