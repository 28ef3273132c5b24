"""Builds the grammar that constrains an output, in llguidance's Lark syntax."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from replica.errors import RequestError
from replica.structured_output.draft import GrammarDraft, SchemaRule
from replica.text.formats.tool_formats import END_THINK, THINK, ToolCallFormat
from replica.text.output_parser import ReasoningMode

MAX_CHARACTERS = 512 << 10  # in a request's strict schemas, and again in its others
_NON_OBJECT_TEXT = r"/[^{\s](?s:.*)/"


class GrammarBuilder:
    """`json` and `tool_calls` add rules and return an expression, for `build` to combine."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        """`tag_ids`: the tags to match as single tokens."""
        self._tag_ids, self._rules, self._schemas = tag_ids, list[str](), list[SchemaRule]()
        self._characters = Counter[bool]()  # by strictness
        self._tag_pattern = re.compile(f"({'|'.join(map(re.escape, tag_ids)) or '(?!)'})")

    def build(self, reasoning: ReasoningMode, alternatives: list[str]) -> GrammarDraft:
        """The whole grammar: any reasoning section, and then one of the alternatives."""
        think_section = ""
        if reasoning != "off":
            think_section = f"{self._until(END_THINK)} /\\n{{0,2}}/"
        if reasoning == "optional":
            think_section = f"({self._literal(THINK)} {think_section})?"
        start = f"start: {think_section} ({' | '.join(alternatives)})"
        lark = "\n".join([start, *self._rules, r"TEXT: /(?s:.*)/"])
        return GrammarDraft(lark, tuple(self._schemas))

    def json(self, schema: Mapping[str, Any], tool: str | None = None, strict: bool = True) -> str:
        text = json.dumps(dict(schema), ensure_ascii=False)
        if self._characters[strict] + len(text) <= MAX_CHARACTERS:
            self._characters[strict] += len(text)
        elif strict:
            reason = f"A request's schemas may have {MAX_CHARACTERS} characters at most."
            raise RequestError(reason, "tools" if tool else "response_format")
        else:
            text = '{"type": "object"}'
        self._schemas.append(SchemaRule(f"s{len(self._schemas)}", text, strict, tool))
        return self._schemas[-1].name

    def tool_calls(
        self,
        tool_format: ToolCallFormat,
        schemas: Mapping[str, Any],
        strict: Collection[str],
        parallel: bool,
        allow_text: bool = False,
    ) -> str:
        """Calls of these functions. With `allow_text`, free text may come first, or alone.

        `strict` names those whose schemas must not be relaxed.
        """
        before, after = tool_format.name_prefix, tool_format.arguments_prefix
        headers = {name: self._literal(before + name + after) for name in schemas}
        each = (
            f"{headers[name]} {self.json(schema, name, name in strict)}"
            for name, schema in schemas.items()
        )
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
