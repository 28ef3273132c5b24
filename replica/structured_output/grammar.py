"""Builds the grammar that constrains an output, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from replica.errors import RequestError
from replica.text.output_parser import ReasoningMode
from replica.text.tool_formats import END_THINK, THINK, ToolCallFormat

MAX_CHARACTERS = 512 << 10  # in all of a request's schemas
# Flexible whitespace lets a model pad for ever. Templates write earlier calls in this style too, so
# the next turn finds the output's blocks in the cache.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_NON_OBJECT_TEXT = r"/[^{\s](?s:.*)/"


class GrammarBuilder:
    """`json` and `tool_calls` add rules and return an expression, for `build` to combine."""

    def __init__(self, tag_ids: Mapping[str, int], added: Collection[str]) -> None:
        """`tag_ids`: the tags to match as single tokens. `added`: all added tokens' texts."""
        self._added = added
        self._tag_ids, self._rules, self._characters = tag_ids, list[str](), 0
        self._tag_pattern = re.compile(f"({'|'.join(map(re.escape, tag_ids)) or '(?!)'})")

    def build(self, reasoning: ReasoningMode, alternatives: list[str]) -> str:
        """The whole grammar: any reasoning section, and then one of the alternatives."""
        think_section = ""
        if reasoning != "off":
            think_section = f"{self._until(END_THINK)} /\\n{{0,2}}/"
        if reasoning == "optional":
            think_section = f"({self._literal(THINK)} {think_section})?"
        start = f"start: {think_section} ({' | '.join(alternatives)})"
        text = "\n".join([start, *self._rules, r"TEXT: /(?s:.*)/"])
        # Where only one text can follow, llguidance forces the tokens that the tokenizer gives for
        # it. If that text spells a special token, it would force one that the grammar forbids.
        spells_added_token = any(token in text for token in self._added if token.strip())
        return _NO_FORCING + text if spells_added_token else text

    def json(self, schema: Mapping[str, Any], param: str) -> str:
        text = json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False)
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            reason = f"A request's schemas may have {MAX_CHARACTERS} characters at most."
            raise RequestError(reason, param)
        return self._rule(f"%json {text}")

    def tool_calls(
        self,
        tool_format: ToolCallFormat,
        schemas: Mapping[str, Any],
        parallel: bool,
        allow_text: bool = False,
    ) -> str:
        """Calls of these functions. With `allow_text`, free text may come first, or alone."""
        before, after = tool_format.name_prefix, tool_format.arguments_prefix
        headers = {name: self._literal(before + name + after) for name in schemas}
        each = (f"{headers[name]} {self.json(schema, 'tools')}" for name, schema in schemas.items())
        call = self._rule(f"({' | '.join(each)}) {self._literal(tool_format.call_end)}")
        more = ""
        if parallel and tool_format.separator:
            more = f"({self._literal(tool_format.separator)} {call})*"
        start, end = self._literal(tool_format.list_start), self._literal(tool_format.list_end)
        call_list = f"{start} {call} {more} {end}"
        if not allow_text:
            return f"{self._literal(tool_format.bot_token)} {call_list}"
        if not tool_format.bot_token:
            return f"{call_list} | {_NON_OBJECT_TEXT}"
        return f"{self._until(tool_format.bot_token)} {call_list} | TEXT"

    def _until(self, tag: str) -> str:
        if tag in self._tag_ids:
            return f"TEXT {self._literal(tag)}"
        return self._rule(f"TEXT {self._literal(tag)}", "[lazy]")

    def _literal(self, text: str) -> str:
        parts = filter(None, self._tag_pattern.split(text))
        return " ".join(
            f"<[{self._tag_ids[p]}]>" if p in self._tag_ids else json.dumps(p) for p in parts
        )

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
