"""The model, its KV tensors and the sampler, driven by the engine's steps."""
