"""From logits to tokens: penalties, grammar masks and the sampler."""
