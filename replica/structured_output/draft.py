"""A grammar whose schemas are as the user gave them, and how it becomes one that compiles."""

import json
from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from replica.errors import RequestError
from replica.structured_output.arguments.rules import LiteralRules, ParameterRules
from replica.structured_output.compiler import error_cause, new_matcher
from replica.structured_output.lark import Lark, json_rule
from replica.structured_output.normalize import Enforcement, SchemaError, normalize
from replica.structured_output.one_of import allowed_values
from replica.structured_output.patterns import min_length_bound
from replica.structured_output.text_grammar import embed
from replica.text.formats.syntax import Literals, Parameters, Syntax
from replica.text.formats.value_types import ParameterTypes
from replica.text.messages import TextGrammar

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Where only one text can follow, llguidance forces the tokens that the tokenizer gives for it.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_MAX_FORCED_CHARACTERS = 2048  # it tokenizes all of that text again at every step


class SchemaRule(NamedTuple):
    name: str  # of the rule
    schema: str  # as JSON
    strict: bool
    tool: str | None  # whose parameters it describes. None: it is the `response_format`.
    syntax: Syntax = None
    input_grammar: TextGrammar | None = None  # takes the place of the schema

    def refusal(self, cause: str) -> RequestError:
        if self.input_grammar:
            reason = f"The grammar of the tool {self.tool} is not supported: {cause}."
            return RequestError(reason, "tools")
        if self.tool is None:
            return RequestError(f"The JSON schema is not supported: {cause}.", "response_format")
        reason = f"The JSON schema of the strict tool {self.tool} is not supported: {cause}."
        return RequestError(reason, "tools")


class Vocabulary(NamedTuple):
    tokenizer: "LLTokenizer"
    added: Collection[str]  # the added tokens' texts
    size: int  # of the model's logits

    def can_force(self, grammar: str) -> bool:
        """False if a forced text might give a token that the grammar forbids or the model lacks."""
        extra = range(self.size, self.tokenizer.vocab_size)
        spells_added_token = any(token in grammar for token in self.added if token.strip())
        return not spells_added_token and all(map(self.tokenizer.is_special_token, extra))


class _Part(NamedTuple):
    """The rules for one schema."""

    lark: str
    can_force: bool


class GrammarDraft(NamedTuple):
    lark: str  # all but the schemas' rules
    schemas: tuple[SchemaRule, ...]
    tag_ids: tuple[tuple[str, int], ...] = ()

    def refusal(self, reason: str) -> RequestError:
        if tools := [rule.tool for rule in self.schemas if rule.input_grammar]:
            reason += (
                f" The cause may be the grammar of the tool {' or '.join(map(str, tools)):.500}."
            )
        has_format = any(rule.tool is None for rule in self.schemas)
        return RequestError(reason, "response_format" if has_format else "tools")

    def finish(self, vocabulary: Vocabulary, leniency: Enforcement) -> str:
        """Return a grammar that compiles. This may take any amount of time and memory.

        Schemas that are not strict get `leniency`, or less enforcement if they fail by themselves.
        """
        grammar = self._text(vocabulary, [self._part(rule, leniency) for rule in self.schemas])
        if _error(vocabulary, grammar):
            parts = [self._compilable(vocabulary, rule, leniency) for rule in self.schemas]
            if cause := _error(vocabulary, grammar := self._text(vocabulary, parts)):
                raise self.refusal(f"The JSON schema is not supported: {cause}.")
        return grammar

    def _text(self, vocabulary: Vocabulary, parts: list[_Part]) -> str:
        text = "\n".join([self.lark, *(part.lark for part in parts)])
        can_force = all(part.can_force for part in parts) and vocabulary.can_force(text)
        return text if can_force else _NO_FORCING + text

    def _compilable(self, vocabulary: Vocabulary, rule: SchemaRule, leniency: Enforcement) -> _Part:
        """A schema's rules, with the most enforcement under which they compile by themselves."""
        part = self._part(rule, leniency)
        cause = _error(vocabulary, f"{_NO_FORCING}start: {rule.name}\n{part.lark}")
        if cause and rule.strict:
            raise rule.refusal(cause)
        if cause and leniency < Enforcement.OBJECT:
            return self._compilable(vocabulary, rule, Enforcement(leniency + 1))
        return part

    def _part(self, rule: SchemaRule, leniency: Enforcement) -> _Part:
        lark, given, schema = Lark(dict(self.tag_ids), f"{rule.name}_"), json.loads(rule.schema), {}
        try:
            schema = normalize(given, Enforcement.STRICT if rule.strict else leniency)
            if rule.input_grammar:
                body = _input(lark, rule.syntax, rule.input_grammar, str(rule.tool))
            elif isinstance(rule.syntax, Parameters):
                types = ParameterTypes.of(given)
                body = ParameterRules(lark, schema, rule.syntax, types).arguments()
            elif isinstance(rule.syntax, Literals):
                body = LiteralRules(lark, schema, rule.syntax).arguments()
            else:
                body = json_rule(schema)
        except SchemaError as error:
            if rule.strict or leniency == Enforcement.OBJECT:
                raise rule.refusal(str(error)[:500]) from None
            return self._part(rule, Enforcement(leniency + 1))
        # llguidance panics if it forces a token after a lexeme whose end it cannot foresee.
        is_json = not (rule.syntax or rule.input_grammar)
        can_force = is_json and _forced_length_bound(schema) <= _MAX_FORCED_CHARACTERS
        return _Part("\n".join([f"{rule.name}: {body}", *lark.rules]), can_force)


def _error(vocabulary: Vocabulary, grammar: str) -> str:
    return error_cause(new_matcher(vocabulary.tokenizer, grammar))


def _input(lark: Lark, syntax: Syntax, grammar: TextGrammar, tool: str) -> str:
    """The arguments of a tool whose one parameter, `input`, must match a grammar."""
    if isinstance(syntax, Parameters):
        before = f"{syntax.key_start}input{syntax.key_end}{syntax.padding}"
        close, after = syntax.padding + syntax.value_end, syntax.after
    elif isinstance(syntax, Literals) and syntax.quote:
        before, close = f"{syntax.start}input{syntax.assign}{syntax.quote}", syntax.quote
        after = syntax.end
    elif isinstance(syntax, Literals):
        before, close, after = f'{syntax.start}input{syntax.assign}"', "", f'"{syntax.end}'
    else:
        before, close, after = '{"input": "', "", '"}'
    end = lark.leading_text(close)
    text = lark.rule(embed(grammar, tool, json_escaped=not close, end=end))
    return f"{lark.literal(before)} {text} {lark.literal(close[len(end) :] + after)}"


def _forced_length_bound(root: dict[str, Any]) -> int:
    """About the most characters in a row that a normalized schema can leave no choice over."""
    visiting = set()

    @cache
    def definition(name: str) -> int:
        if name in visiting:
            return 0
        visiting.add(name)
        return length(root["$defs"][name])

    def length(node: Any) -> int:
        if not isinstance(node, dict):
            return 0
        required = set(node.get("required", ()))
        keys = {name: len(name) + length(each) for name, each in node.get("properties", {}).items()}
        choices = [
            *(len(json.dumps(value)) for value in allowed_values(node) or ()),
            *map(length, node.get("anyOf", []) + node.get("oneOf", [])),
            *(size for name, size in keys.items() if name not in required),
        ]
        others = [node.get("additionalProperties")]
        for pattern, each in node.get("patternProperties", {}).items():
            others.append({"pattern": pattern, "allOf": [each]})
        parts = [
            max(choices, default=1),
            *(keys.get(name, len(name)) for name in required),
            *map(length, node.get("allOf", []) + node.get("prefixItems", [])),
            (length(node.get("items")) + 2) * max(node.get("minItems", 0), 1),
            max(map(length, others)) * max(node.get("minProperties", 0), 1),
            min_length_bound(node["pattern"]) + node.get("minLength", 0)
            if "pattern" in node
            else 0,
            definition(node["$ref"].rpartition("/")[2]) if "$ref" in node else 0,
        ]
        return int(sum(parts))

    return length(root)
