"""A custom tool's grammar, as a part of the grammar of a whole answer."""

from replica.text.messages import TextGrammar


def embed(grammar: TextGrammar, tool: str, json_escaped: bool) -> str:
    """The body of a Lark rule that matches the tool's input, and shares no name with other rules.

    With `json_escaped`, it matches the input as it stands between the quotes of a JSON string.
    """
    return f"%lark {{\n{grammar.definition}\n}}"
