"""Parsing reasoning and tool calls from unconstrained output."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replica.text.formats.tool_formats import (
    HERMES,
    LLAMA3,
    MISTRAL_ARGS,
    MISTRAL_LIST,
    TOOL_FORMATS,
)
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
        (LLAMA_CALLS, '{"name": "f"}', "", '{"name": "f"}', []),
    ],
)
def test_unconstrained_output_is_parsed_in_any_chunking(
    config, text, size, reasoning, content, calls
):
    choice = parse(config, text, size)
    assert (choice.reasoning_content, choice.text) == (reasoning, content)
    assert choice.tool_calls == [("f", arguments) for arguments in calls]


_PIECES = (
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<tool",
    "{",
    "}",
    "[",
    "]",
    '"',
    "\\",
)
_PIECES += (
    '{"name": "f", "arguments": ',
    '{"name": "f", "parameters": ',
    "f",
    " ",
    "\n",
    ",",
    ";",
    "{}",
)


@settings(deadline=None, derandomize=True, max_examples=1500)
@given(st.sampled_from(TOOL_FORMATS), st.lists(st.sampled_from(_PIECES), max_size=12).map("".join))
def test_chunks_change_nothing_and_what_is_no_call_is_content(tool_format, text):
    whole, split = (
        parse(ParserConfig("off", tool_format, frozenset("f")), text, n) for n in (1000, 1)
    )
    assert (whole.text, whole.tool_calls) == (split.text, split.tool_calls)
    assert whole.tool_calls or whole.text == text


def test_a_call_that_ends_within_its_arguments_is_truncated():
    parser = OutputParser(HERMES_CALLS)
    parser.add(CALL[:-18], last=True)
    assert parser.tool_calls.truncated
