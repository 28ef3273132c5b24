"""The models' forward passes, and the loading of their weights."""
