"""The engine loop and its scheduler. It holds no tensors and no text, and does no I/O."""
