"""Matrix products, for each type of weight."""
