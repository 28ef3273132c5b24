"""The models and adapters behind one address, and the choice among them."""
