"""Writes rules in llguidance's Lark syntax.

Its lexer is greedy and never goes back. So where one lexeme could run on into a longer one that
then fails, the two must be written as one.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"
# Flexible whitespace lets a model pad for ever. Templates write earlier calls in this style too, so
# the next turn finds the output's blocks in the cache.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class Lark:
    def __init__(self, tag_ids: Mapping[str, int], prefix: str) -> None:
        """`tag_ids`: the tags to match as single tokens. `prefix` begins the rules' names."""
        self._tag_ids, self._prefix = tag_ids, prefix
        self._tag_pattern = re.compile(f"({'|'.join(map(re.escape, tag_ids)) or '(?!)'})")
        self.rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, options: str = "") -> str:
        """Add a rule, and return its name."""
        if (body, options) not in self._names:
            self._names[body, options] = self.define(self.declare(), body, options)
        return self._names[body, options]

    def declare(self) -> str:
        """The name of a rule that is yet to be defined, so that it can refer to itself."""
        self.rules.append("")
        return f"{self._prefix}{len(self.rules) - 1}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self.rules[int(name[len(self._prefix) :])] = f"{name}{options}: {body or string('')}"
        return name

    def literal(self, text: str) -> str:
        """A format's own text, whose tags are tokens."""
        parts = filter(None, self._tag_pattern.split(text))
        return " ".join(
            f"<[{self._tag_ids[part]}]>" if part in self._tag_ids else string(part)
            for part in parts
        )

    def leading_text(self, text: str) -> str:
        """What comes before the first token of a literal."""
        return self._tag_pattern.split(text)[0]

    def lexeme(self, expression: str, then: str = "") -> str:
        """A regular expression, in one lexeme with the leading text of the literal `then`."""
        text = self.leading_text(then)
        body = f"({expression}) {string(text) if text else ''}"
        if (body, "lexeme") not in self._names:
            self._names[body, "lexeme"] = name = f"{self._prefix.upper()}{len(self.rules)}"
            self.rules.append(f"{name}: {body}")
        return f"{self._names[body, 'lexeme']} {self.literal(then[len(text) :])}"

    def until(self, tag: str) -> str:
        """Any text, and then `tag`."""
        if self._tag_pattern.search(tag):
            return self.lexeme(ANY_TEXT, tag)
        return self.rule(f"{ANY_TEXT} {string(tag)}", "[lazy]")


def string(text: str) -> str:
    """Any text, as text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(alternatives: list[str]) -> str:
    return f"({' | '.join(alternatives)})"


def json_rule(schema: dict[str, Any]) -> str:
    """The body of a rule for the JSON that a normalized schema allows."""
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE}, ensure_ascii=False)}"
