"""Gated DeltaNet's convolution and delta rule, on recurrent states that lie in pages."""
