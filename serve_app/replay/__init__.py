"""Puts an agent's earlier turns into its prompt as the very tokens that were generated.

A client sends a turn back parsed, and the template writes it in its own spelling. If the model
spelled it otherwise, the cached blocks are lost from there on.
"""
