"""Layers that models share: tensor parallelism, the embedding and the LM head."""
