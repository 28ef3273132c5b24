"""Parsing reasoning and tool calls from unconstrained output."""

import ast
import json
import random

import pytest

from replica.text.formats.syntax import Parameters
from replica.text.formats.tool_formats import (
    DEEPSEEK_V3,
    GEMMA4,
    GLM_4_7,
    GRANITE,
    HERMES,
    LLAMA3,
    MISTRAL_ARGS,
    MISTRAL_LIST,
    OLMO3,
    QWEN3_CODER,
    TOOL_FORMATS,
)
from replica.text.formats.value_types import ParameterTypes
from replica.text.output_parser import OutputParser, ParserConfig
from replica.text.output_processor import Choice


def parse(config, text, size):
    parser, choice = OutputParser(config), Choice()
    for start in range(0, len(text), size):
        choice.pieces += parser.add(text[start : start + size])
    choice.pieces += parser.add("", last=True)
    return choice


HERMES_CALLS = ParserConfig("optional", HERMES, frozenset({"f"}))
LLAMA_CALLS = ParserConfig("off", LLAMA3, frozenset({"f"}))
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@pytest.mark.parametrize("size", [1, 2, 1000])
@pytest.mark.parametrize(
    ("config", "text", "reasoning", "content", "calls"),
    [
        (HERMES_CALLS, "<think>\nHm.\n</think>\n\nYes. ", "Hm.", "Yes. ", []),
        (
            HERMES_CALLS,
            f"<think>{CALL}</think>One moment.\n{CALL}\nDone.",
            CALL,
            "One moment.Done.",
            ['{"a": 1}'],
        ),
        (HERMES_CALLS, "<think>cut </thi", "cut </thi", "", []),
        (ParserConfig("started"), "Hm.</think>A <think> tag.", "Hm.", "A <think> tag.", []),
        (
            HERMES_CALLS,
            '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
            "",
            "",
            ['{"a": 1}'],
        ),
        (HERMES_CALLS, '<tool_call>{"name": "f"}</tool_call>', "", "", ["{}"]),
        (HERMES_CALLS, '<tool_call>{"name": "f", "arguments": "{}"}', "", "", ["{}"]),
        (
            HERMES_CALLS,
            f'<tool_call>{{"name": "f", "arguments": {{}}\n</tool_call>\n{CALL}',
            "",
            "",
            ["{}", '{"a": 1}'],
        ),
        (HERMES_CALLS, '<tool_call>{"name": "f", "arguments": {"a', "", "", ['{"a']),
        (
            ParserConfig("off", HERMES, parallel_tool_calls=False),
            f"{CALL}\n{CALL} more",
            "",
            "",
            ['{"a": 1}'],
        ),
        (ParserConfig("off", HERMES, json_content=True), f'["{CALL}"]', "", f'["{CALL}"]', []),
        (
            LLAMA_CALLS,
            '{"name": "f", "parameters": {}}; {"name": "f", "parameters": {}}',
            "",
            "",
            ["{}", "{}"],
        ),
        (
            LLAMA_CALLS,
            '{"name": "Ada", "parameters": {}}',
            "",
            '{"name": "Ada", "parameters": {}}',
            [],
        ),
        (LLAMA_CALLS, '{"name": "f", "parameters": {}\nThere.', "", "\nThere.", ["{}"]),
        (HERMES_CALLS, '<tool_call>{"name": "f", "arguments": null}', "", "", ["{}"]),
        (
            ParserConfig("off", MISTRAL_LIST),
            '[TOOL_CALLS][{"name": "f", "arguments": {}, {"name": "f", "arguments": {}}]',
            "",
            "",
            ["{}", "{}"],
        ),
        (
            ParserConfig("off", MISTRAL_ARGS),
            "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}",
            "",
            "",
            ["{}"],
        ),
        (
            ParserConfig("off", GRANITE),  # as the real model writes them
            '<tool_call>[{"arguments": {"a": 1}, "name": "f"}, {"arguments": {}, "name": "f"}]',
            "",
            "",
            ['{"a": 1}', "{}"],
        ),
        (LLAMA_CALLS, '{"name": "f"}', "", '{"name": "f"}', []),
    ],
)
def test_unconstrained_output_is_parsed_in_any_chunking(
    config, text, size, reasoning, content, calls
):
    choice = parse(config, text, size)
    assert (choice.reasoning_content, choice.text) == (reasoning, content)
    assert choice.tool_calls == [("f", arguments) for arguments in calls]


def pieces_of(form):
    """A format's own literals, whole and halved, with what else its parser looks for."""
    fields = [*vars(form).values(), *(vars(form.syntax).values() if form.syntax else ())]
    own = [text for text in fields if text and isinstance(text, str)]
    own += (spelling.header("f") for spelling in form.spellings)
    return [*own, *(text[: len(text) // 2] for text in own), *"{}[]()\"'\\f1 \n,;=", "{}", "True"]


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.name)
def test_chunks_change_nothing_and_what_is_no_call_is_content(form):
    rng, pieces = random.Random(0), pieces_of(form)
    config = ParserConfig("optional" if form.channels else "off", form, frozenset("f"))
    syntax = form.syntax
    start = getattr(syntax, "start", "{")
    if isinstance(syntax, Parameters):
        start = f"{syntax.key_start}a{syntax.key_end}"
    for _ in range(150):
        text = rng.choice(["", form.header("f"), form.header("f") + start])
        text += "".join(rng.choices(pieces, k=rng.randrange(12)))
        whole, split = (parse(config, text, size) for size in (1000, 1))
        assert (whole.text, whole.tool_calls) == (split.text, split.tool_calls), text
        assert whole.tool_calls or form.channels or whole.text == text


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "  12\n\n", "  12\n\n"),
        ({"type": "string"}, "<a></parameter>\n</a>", "<a></parameter>\n</a>"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None, False, \"it's\"]}", {"a": [None, False, "it's"]}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[a]", "[a]"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/name"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/name"}], "description": "a"}, "true", "true"),
        ({"$ref": "#/properties/a"}, "1.5", 1.5),
        ({}, '"a"', '"a"'),
        ({"type": 7, "anyOf": 7, "$ref": 7}, "{}", {}),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(schema, written, value):
    types = ParameterTypes.of({"properties": {"a": schema}, "$defs": {"name": {"type": "string"}}})
    config = ParserConfig("off", QWEN3_CODER, parameter_types={"f": types})
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>"
    for size in 1, 1000:
        ((_, arguments),) = parse(config, text, size).tool_calls
        assert json.loads(arguments) == {"a": value}


@pytest.mark.parametrize(
    "literal",
    [r"""'\x41\u00e9\U0001F9A9\'"\\\n'""", "(1, -2.5e3, [True, None,],)", "{'a': {\"b\": ''}}"],
)
def test_literals_are_read_as_python_reads_them(literal):
    choice = parse(ParserConfig("off", OLMO3), f"<function_calls>f(a = {literal}, b=1,)", 1)
    expected = json.loads(json.dumps({"a": ast.literal_eval(literal), "b": 1}))
    assert json.loads(choice.tool_calls[0].arguments) == expected


@pytest.mark.parametrize(
    ("form", "start"),
    [
        (QWEN3_CODER, "<parameter=a>\n"),
        (GLM_4_7, "<arg_key>a</arg_key><arg_value>"),
        (GEMMA4, '{a:<|"|>'),
        (OLMO3, "(a='"),
    ],
)
def test_a_string_streams_before_it_ends(form, start):
    parser = OutputParser(ParserConfig("off", form))
    assert parser.add(f"{form.header('f')}{start}one") == [
        ("call", "f"),
        ("arguments", '{"a": "one'),
    ]
    assert parser.add('\t"two') == [("arguments", '\\t\\"two')]
    assert parser.add("", last=True) == []
    assert parser.tool_calls.truncated


@pytest.mark.parametrize(
    ("form", "arguments"), [(HERMES, "{}"), (QWEN3_CODER, ""), (DEEPSEEK_V3, "{}"), (OLMO3, "()")]
)
def test_the_only_call_allowed_is_done_at_its_closing_tag(form, arguments):
    parser = OutputParser(ParserConfig("off", form, parallel_tool_calls=False))
    for character in form.header("f") + arguments + form.call_end + form.list_end:
        assert not parser.tool_calls.done
        parser.add(character)
    assert parser.tool_calls.done


def test_a_call_that_ends_within_its_arguments_is_truncated():
    parser = OutputParser(HERMES_CALLS)
    parser.add(CALL[:-18], last=True)
    assert parser.tool_calls.truncated
