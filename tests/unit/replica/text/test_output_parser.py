"""Reading what an unconstrained model writes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replica.text.output_parser import OutputParser, ParserConfig
from replica.text.output_processor import Choice
from replica.text.tool_formats import HERMES, TOOL_FORMATS


def read(expected, text, size):
    reader, choice = OutputParser(expected), Choice()
    for start in range(0, len(text), size):
        choice.pieces += reader.add(text[start : start + size])
    choice.pieces += reader.add("", last=True)
    return choice


HERMES_CALLS = ParserConfig("maybe", HERMES, frozenset({"f"}))
LLAMA_CALLS = ParserConfig("no", TOOL_FORMATS[-1], frozenset({"f"}))
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@pytest.mark.parametrize("size", [1, 2, 1000])
@pytest.mark.parametrize(
    ("expected", "text", "reasoning", "content", "calls"),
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
        (ParserConfig("begun"), "Hm.</think>A <think> tag.", "Hm.", "A <think> tag.", []),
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
        (ParserConfig("no", HERMES, parallel=False), f"{CALL}\n{CALL} more", "", "", ['{"a": 1}']),
        (ParserConfig("no", HERMES, calls_lead=True), f'["{CALL}"]', "", f'["{CALL}"]', []),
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
            ParserConfig("no", TOOL_FORMATS[1]),
            '[TOOL_CALLS][{"name": "f", "arguments": {}, {"name": "f", "arguments": {}}]',
            "",
            "",
            ["{}", "{}"],
        ),
        (
            ParserConfig("no", TOOL_FORMATS[3]),
            "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}",
            "",
            "",
            ["{}"],
        ),
        (LLAMA_CALLS, '{"name": "f"}', "", '{"name": "f"}', []),
    ],
)
def test_what_models_write_unconstrained(expected, text, size, reasoning, content, calls):
    choice = read(expected, text, size)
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
def test_chunks_change_nothing_and_what_is_no_call_is_content(syntax, text):
    whole, split = (read(ParserConfig("no", syntax, frozenset("f")), text, n) for n in (1000, 1))
    assert (whole.text, whole.tool_calls) == (split.text, split.tool_calls)
    assert whole.tool_calls or whole.text == text


def test_a_call_that_ends_within_its_arguments_is_not_whole():
    reader = OutputParser(HERMES_CALLS)
    reader.add(CALL[:-18], last=True)
    assert reader.cut_short
