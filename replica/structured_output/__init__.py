"""JSON schemas and tool formats as llguidance grammars."""
