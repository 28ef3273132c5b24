"""The processor's features, and the vector types and inner loops that are written for them."""
