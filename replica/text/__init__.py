"""Text to token ids and back: chat templates, detokenizing and stop strings."""
