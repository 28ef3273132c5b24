"""A checkpoint's files and shape: found, checked and fingerprinted, with no weights loaded."""
