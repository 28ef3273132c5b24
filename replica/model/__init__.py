"""A model as its files describe it: found, checked and fingerprinted, with no weights loaded."""
