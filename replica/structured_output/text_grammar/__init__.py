"""A custom tool's grammar, as a part of the grammar of a whole answer."""

from replica.structured_output.text_grammar.writer import embed

__all__ = ["embed"]
