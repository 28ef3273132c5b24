"""Writes the grammar of a chat's answer, in llguidance's Lark."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from replica.errors import RequestError
from replica.text.tool_formats import END_THINK, THINK, ToolCallFormat

MAX_CHARACTERS = 512 << 10  # in all of a request's schemas
# Free white space lets a model pad for ever. This is also how templates write earlier calls, so the
# next turn finds the answer's blocks in the cache.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_NO_OBJECT = r"/[^{\s](?s:.*)/"


class GrammarBuilder:
    """Rules are added as they are needed. Each method returns an expression."""

    def __init__(self, tokens: Mapping[str, int], added: Collection[str]) -> None:
        """`tokens` has the tags to write as one token. `added` has all of the added tokens."""
        self._added = added
        self._tokens, self._rules, self._characters = tokens, list[str](), 0
        self._tags = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    def text(self, thinking: str, alternatives: list[str]) -> str:
        thought = ""
        if thinking != "no":
            thought = f"{self._until(END_THINK)} /\\n{{0,2}}/"
        if thinking == "maybe":
            thought = f"({self._literal(THINK)} {thought})?"
        start = f"start: {thought} ({' | '.join(alternatives)})"
        text = "\n".join([start, *self._rules, r"TEXT: /(?s:.*)/"])
        # Where only one text can follow, llguidance forces the tokens that the tokenizer gives for
        # it. If that text spells a special token, it would force one that the grammar forbids.
        spells = any(token in text for token in self._added if token.strip())
        return _NO_FORCING + text if spells else text

    def json(self, schema: Mapping[str, Any], param: str) -> str:
        text = json.dumps({**schema, "x-guidance": _STYLE}, ensure_ascii=False)
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            reason = f"A request's schemas may have {MAX_CHARACTERS} characters at most."
            raise RequestError(reason, param)
        return self._rule(f"%json {text}")

    def calls(
        self,
        syntax: ToolCallFormat,
        schemas: Mapping[str, Any],
        parallel: bool,
        after_text: bool = False,
    ) -> str:
        """Calls of these functions. With `after_text`, any text may come first, or alone."""
        heads = {name: self._literal(syntax.opening + name + syntax.middle) for name in schemas}
        each = (f"{heads[name]} {self.json(schema, 'tools')}" for name, schema in schemas.items())
        call = self._rule(f"({' | '.join(each)}) {self._literal(syntax.closing)}")
        more = f"({self._literal(syntax.between)} {call})*" if parallel and syntax.between else ""
        listed = f"{self._literal(syntax.start)} {call} {more} {self._literal(syntax.end)}"
        if not after_text:
            return f"{self._literal(syntax.marker)} {listed}"
        if not syntax.marker:
            return f"{listed} | {_NO_OBJECT}"
        return f"{self._until(syntax.marker)} {listed} | TEXT"

    def _until(self, tag: str) -> str:
        if tag in self._tokens:
            return f"TEXT {self._literal(tag)}"
        return self._rule(f"TEXT {self._literal(tag)}", "[lazy]")

    def _literal(self, text: str) -> str:
        parts = filter(None, self._tags.split(text))
        return " ".join(
            f"<[{self._tokens[p]}]>" if p in self._tokens else json.dumps(p) for p in parts
        )

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
