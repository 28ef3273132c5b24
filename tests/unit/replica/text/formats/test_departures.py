"""What models write that their templates would not, and requests that templates stumble over."""

import pytest

from tests.unit.replica.text.formats.family import ASK, NO_THINKING, calls_of, function

STRINGS = {"city": {"type": "string"}, "state": {"type": "string"}}
TOOLS = [function("w", {"type": "object", "properties": STRINGS})]
OPEN, CLOSE = "<tool_call>\n<function=w>\n", "\n</function>\n</tool_call>"
CALL = f"{OPEN}<parameter=city>\nDallas\n</parameter>{CLOSE}"
DALLAS = {"city": "Dallas"}
Q = '<|"|>'


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "qwen3_coder",
            f"{OPEN}<parameter=city>\nDallas\n<parameter=state>\nTX\n</parameter>{CLOSE}",
            [{"city": "Dallas", "state": "TX"}],
        ),
        ("qwen3_coder", f"{OPEN}<parameter=city>\nDallas{CLOSE}\n{CALL}", [DALLAS, DALLAS]),
        (
            "qwen3_coder",
            f"{OPEN}<parameter=city>\na\n<parameter=city>\n<parameter=x>\n</parameter>{CLOSE}",
            [{"city": "a\n<parameter=city>\n<parameter=x>"}],
        ),
        (
            "gemma4",
            f"<|tool_call>call:w{{o:{{test:unit:{Q}x{Q},http://a/b:1,it's:true}}}}<tool_call|>",
            [{"o": {"test:unit": "x", "http://a/b": 1, "it's": True}}],
        ),
        ("gemma4", "<|tool_call>call:w{city:12:30}<tool_call|>", [{"city": "12:30"}]),
        (
            "olmo3_instruct",
            '<function_calls>w(city="""a\n"b" c""", x=.5, y=""), w()</function_calls>',
            [{"city": 'a\n"b" c', "x": 0.5, "y": ""}, {}],
        ),
    ],
)
def test_a_call_in_a_spelling_of_the_models_own(load, name, text, expected):
    choice = load(name).answer(load(name).render(tools=TOOLS, **NO_THINKING), text)
    assert (calls_of(choice), choice.text) == ([("w", each) for each in expected], "")


@pytest.mark.parametrize(
    ("text", "reasoning", "calls"),
    [
        (f"Need it.\n{CALL}\n", "Need it.", [("w", DALLAS)]),
        (f"Say\n{CALL}\n</think>", f"Say\n{CALL}", []),
        (f"Say\n{CALL}? No", f"Say\n{CALL}? No", []),
    ],
)
def test_a_call_in_reasoning_counts_only_if_it_ends_the_turn(load, text, reasoning, calls):
    family = load("qwen3_8")
    choice = family.answer(family.render(tools=TOOLS), text)
    assert (choice.reasoning_content, calls_of(choice), choice.text) == (reasoning, calls, "")


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_gemma_may_reopen_the_channel_that_its_prompt_closed(load, tools):
    family = load("gemma4_v10")
    choice = family.answer(family.render(tools=tools), "<|channel>thought\nHm.<channel|>Hi")
    assert (choice.reasoning_content, choice.text) == ("Hm.", "Hi")


@pytest.mark.parametrize("name", ["qwen3_8", "glm5", "deepseek_r1_distill"])
def test_an_answer_that_mentions_the_closing_tag_is_kept_whole(load, name):
    family, text = load(name), "Split on the </think> tag."
    tokens = family.render([*ASK, {"role": "assistant", "content": text}, *ASK]).tokens
    assert str(family.encode(text))[1:-1] in str(tokens)


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_8", "deepseek_r1_distill"])
def test_a_leading_section_in_content_is_shown_or_dropped_as_by_a_reasoning_field(load, name):
    answer = {"role": "assistant", "content": "<think>Kept.</think>b"}
    assert ("Kept." in load(name).text([*ASK, answer, *ASK])) == (name != "deepseek_r1_distill")


@pytest.mark.parametrize("name", ["gptoss", "qwen3_coder_v2"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "enum": [1, 2], "default": 1},
        {"type": ["string", "null"], "enum": ["a", None], "default": None},
        {"oneOf": [{"type": "integer"}, {"type": "string"}], "default": 3},
        {"$ref": "#/required/" + "1" * 5000},
        True,
    ],
    ids=range(5),
)
def test_no_template_fails_on_a_schema(load, name, schema):
    tool = function("f", {"type": "object", "properties": {"depth": schema}, "required": ["depth"]})
    assert "depth" in load(name).tokenizer.decode(load(name).render(tools=[tool]).tokens)
