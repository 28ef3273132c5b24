"""The models' weights and forward passes."""
