"""The engine's side of its worker processes."""
