"""Builds the grammar that constrains an output."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from replica.errors import RequestError
from replica.structured_output.draft import GrammarDraft, SchemaRule
from replica.structured_output.lark import ANY_TEXT, Lark, one_of
from replica.text.formats.reasoning import THINK, ReasoningFormat, ReasoningMode
from replica.text.formats.syntax import Parameters, Syntax, ToolCallFormat
from replica.text.messages import TextGrammar

MAX_CHARACTERS = 512 << 10  # in a request's strict schemas, and again in its others
_NON_OBJECT_TEXT = r"/[^{\s](?s:.*)/"
_PREAMBLE = "<|channel|>commentary<|message|>"  # begins gpt-oss's text before a call


class GrammarBuilder:
    """Its methods add rules and return an expression, for `build` to combine."""

    def __init__(self, tag_ids: Mapping[str, int], reasoning: ReasoningFormat = THINK) -> None:
        """`tag_ids`: the tags to match as single tokens."""
        self._tag_ids, self._lark, self._reasoning = tag_ids, Lark(tag_ids, "r"), reasoning
        self._schemas: list[SchemaRule] = []
        self._characters = Counter[bool]()  # by strictness

    def build(self, mode: ReasoningMode, alternatives: list[str]) -> GrammarDraft:
        """The whole grammar: any reasoning section, and then one of the alternatives."""
        lark, reasoning, section = self._lark, self._reasoning, ""
        if mode != "off":
            section = lark.until(reasoning.end) + ("" if reasoning.answer else r" /\n{0,2}/")
        if mode == "optional":
            section = f"({lark.literal(reasoning.start)} {section})?"
        text = "\n".join([f"start: {section} {one_of(alternatives)}", *lark.rules])
        return GrammarDraft(text, tuple(self._schemas), tuple(self._tag_ids.items()))

    def answer(self, mode: ReasoningMode, content: str) -> str:
        """`content`, after the header that some formats give it, unless the prompt has that."""
        header = "" if mode == "off" else self._lark.literal(self._reasoning.answer)
        return f"{header} ({content})"

    def json(
        self,
        schema: Mapping[str, Any],
        tool: str | None = None,
        strict: bool = True,
        syntax: Syntax = None,
    ) -> str:
        text = json.dumps(dict(schema), ensure_ascii=False)
        if not self._has_room(len(text), strict, tool):
            text = '{"type": "object"}'
        self._schemas.append(SchemaRule(f"s{len(self._schemas)}", text, strict, tool, syntax))
        return self._schemas[-1].name

    def tool_input(self, grammar: TextGrammar, tool: str, syntax: Syntax) -> str:
        """The arguments of a tool whose one parameter, `input`, must match `grammar`."""
        self._has_room(len(grammar.definition), True, tool)
        self._schemas.append(
            SchemaRule(f"s{len(self._schemas)}", "{}", True, tool, syntax, grammar)
        )
        return self._schemas[-1].name

    def tool_calls(
        self,
        mode: ReasoningMode,
        tool_format: ToolCallFormat,
        arguments: Mapping[str, str],
        parallel: bool,
        allow_text: bool,
    ) -> str:
        """Calls of the functions whose `arguments` these rules are.

        With `allow_text`, free text may come first, or alone.
        """
        lark = self._lark
        lists = [(f.bot_token, self._list(f, arguments, parallel)) for f in tool_format.spellings]
        calls = one_of([f"{lark.literal(start)} {rest}" for start, rest in lists])
        if tool_format.channels:
            text_end = self._reasoning.end
            if mode == "off":  # the prompt ends inside a message
                before = lark.until(text_end) if allow_text else lark.literal(text_end)
            else:
                before = f"({lark.literal(_PREAMBLE)} {lark.until(text_end)})?" * allow_text
            return f"{before} {calls}" + f" | {self.answer(mode, ANY_TEXT)}" * allow_text
        if allow_text and tool_format.bot_token:
            calls = one_of([*(f"{lark.until(start)} {rest}" for start, rest in lists), ANY_TEXT])
        elif allow_text:
            calls += f" | {_NON_OBJECT_TEXT}"
        return self.answer(mode, calls)

    def _list(self, form: ToolCallFormat, arguments: Mapping[str, str], parallel: bool) -> str:
        """All that follows the bot_token."""
        literal = self._lark.literal
        each = [
            f"{literal(form.name_prefix + name + form.arguments_prefix)} {rule}"
            for name, rule in arguments.items()
        ]
        call = self._lark.rule(f"{one_of(each)} {literal(form.call_end)}")
        more = f"({literal(form.separator or '')} {call})*" if parallel and form.parallel else ""
        end = literal(form.list_end)
        if isinstance(form.syntax, Parameters) and not end:
            end = r'"\n"?'  # Nemotron and Laguna end with one, which must not commit them to more
        return self._lark.rule(f"{literal(form.list_start)} {call} {more} {end}")

    def _has_room(self, characters: int, strict: bool, tool: str | None) -> bool:
        if self._characters[strict] + characters <= MAX_CHARACTERS:
            self._characters[strict] += characters
            return True
        if strict:
            reason = f"A request's schemas may have {MAX_CHARACTERS} characters at most."
            raise RequestError(reason, "tools" if tool else "response_format")
        return False
