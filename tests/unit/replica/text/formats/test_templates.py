"""Every published template: what its prompts hold, and that its turns are parsed back."""

import ast
import json
import re
from functools import cache

import pytest
from transformers.utils.chat_parsing import parse_response

from tests.support.every_template import some_or_slow
from tests.support.templates import NAMES, published
from tests.unit.replica.text.formats.family import (
    ASK,
    NO_THINKING,
    ONE_OF_EACH,
    OWN_TEMPLATES,
    calls_of,
    function,
    results,
    turn,
)

EVERY_TEMPLATE = [*some_or_slow(*ONE_OF_EACH, "deepseek_r1_distill", "olmo3_think"), *OWN_TEMPLATES]
# By a pattern for the start of a template's name. The first match counts, and the rest are generic.
FORMATS = {
    "qwen3_(coder|[5-9])|nemotron": "Qwen3-Coder",
    "qwen3|qwen2_5(?!_vl)": "Hermes",
    "glm|laguna": "GLM",
    "gemma4|diffusion_gemma": "Gemma 4",
    "deepseekv4": "DeepSeek DSML",
    "deepseekv3_v[56]": "DeepSeek V3.1",
    "deepseekv3": "DeepSeek V3",
    "llama3_[12]$": "Llama 3",
    "mistral_[lm]": "Mistral",
    "phi4_mini": "Phi-4-mini",
    "olmo3": "OLMo 3",
    "lfm2": "LFM2",
    "gptoss": "gpt-oss",
    "granite": "Granite",
    "seed": "Seed-OSS",
}
ARGUMENTS = {
    "count": -3,
    "deep": {"a": [1.5, None, {"b": "x, y"}], "c": True},
    "digits": "12",
    "flag": False,
    "text": 'def f():\n    return {"é": "<b>"}',
}
TYPES = "integer", "object", "string", "boolean", "string"
PROPERTIES = {name: {"type": kind} for name, kind in zip(ARGUMENTS, TYPES, strict=True)}
TOOLS = [
    function(name, {"type": "object", "properties": PROPERTIES}) for name in ("edit", "edit_all")
]
THINKING = {"enable_thinking": True, "thinking": True}


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_the_format_is_found(load, name):
    expected = next((f for start, f in FORMATS.items() if re.match(start, name)), "generic")
    assert load(name).formats.tool_format.name == expected


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_no_tool_call_or_result_is_lost(load, name):
    bare = {"type": "function", "function": {"name": "bare_tool"}}
    first = turn([("edit", '{"text": "Value0."}'), ("edit", '{"text": "Value1.')], content="Text.")
    last = turn([("edit", '{"text": "Value2."}')], content="More.", reasoning_content="Hm.")
    last["tool_calls"][0]["id"] = "another"
    early, late = results(first)
    systems = [{"role": "system", "content": f"System{n}."} for n in range(2)]
    loop = [*ASK, first, early, {"role": "assistant", "content": "Waiting."}, late]
    loop += {"role": "assistant", "content": "Done."}, *ASK, last, *results(last, "Last")
    for messages in loop, systems + loop:
        text = load(name).text(messages, tools=[*TOOLS, bare])
        parts = "About edit_all.", "bare_tool", "Result0.", "Result1.", "Last0."
        assert [p for p in (*parts, "Value0.", "Value1.", "Value2.") if p not in text] == []
    assert "System0." in text
    assert "More." in text or name.startswith("llama3_")  # which shows a call or text, never both


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_a_turn_as_the_template_writes_it_is_parsed_back_and_allowed(load, name):
    family, form = load(name), load(name).formats.tool_format
    plain = {"count": 1, "digits": "12", "flag": True}
    # One template does not escape the quotes in its strings.
    for arguments in [plain] if name == "lfm2_2_5_vl_v2" else [ARGUMENTS, plain]:
        calls = [("edit_all", arguments), ("edit", {"count": 1})][: 1 + form.parallel]
        text = family.written(turn(calls), TOOLS, **NO_THINKING)
        choice = family.answer(family.render(tools=TOOLS, **NO_THINKING), text)
        assert (calls_of(choice), choice.finish_reason) == (calls, "tool_calls")
    if form.name != "generic":
        assert choice.text == ""
        forced = family.render(tools=TOOLS, tool_choice="required", **NO_THINKING)
        assert family.allows(forced, text.lstrip("\n")), text


@cache
def response_template(name):
    """TRL's description of a family's answers, read without importing its package."""
    module = ast.parse((published("qwen3").parents[1] / "chat_template_utils.py").read_text())
    known = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    wanted = "_XML_INLINE_VALUE_PARSER", name
    body = [n for n in module.body if isinstance(n, ast.Assign) and n.targets[0].id in wanted]
    exec(compile(ast.Module(body, []), "trl", "exec"), known)
    return known[name]


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("qwen3_8", "qwen3_5"),
        ("glm5", "glm4moe"),
        ("glm4moe", "glm4moe"),
        ("gemma4_v10", "gemma4"),
        ("gptoss", "gptoss"),
    ],
)
def test_transformers_parses_the_same(load, name, oracle):
    family, fields = load(name), {"chat_template_kwargs": THINKING}
    text = family.written(turn([("edit", ARGUMENTS)], reasoning_content="Hm."), TOOLS, **fields)
    prompt, described = family.text(tools=TOOLS, **fields), response_template(f"{oracle}_template")
    theirs = parse_response(text, described, prefix=prompt, tools=TOOLS)
    ours = family.answer(family.render(tools=TOOLS, **fields), text)
    assert calls_of(ours) == [tuple(call["function"].values()) for call in theirs["tool_calls"]]
    assert (
        ours.reasoning_content == theirs.get("reasoning_content", theirs.get("thinking")) == "Hm."
    )


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_no_part_of_a_request_can_write_a_token_that_frames_a_turn(load, name):
    family = load(name)
    inner = {
        *family.formats.tool_format.tags,
        "<think>",
        "</think>",
        "<seed:think>",
        "</seed:think>",
    }
    shown = family.text([*ASK, turn([("f", "{}")]), *results(turn([("f", "{}")]))], tools=TOOLS)
    framing = {
        text: token
        for text, token in family.tokenizer.added.items()
        if token in family.tokenizer.special or (text in shown and text not in inner)
    }

    def control(text):
        tool = function("f", {"type": "object", "properties": {text: {"enum": [text]}}})
        message = turn([(text, json.dumps({text: text}))], content=text, reasoning_content=text)
        messages = [{"role": "system", "content": text}, *ASK, message, *results(message, text)]
        return [t for t in family.render(messages, tools=[tool]).tokens if t in framing.values()]

    assert control("".join(framing)) == control("plain")


@pytest.mark.parametrize("name", [n for n in ("qwen3", "glm5", "deepseekv3_v6") if n in NAMES])
def test_tags_that_are_not_special_are_tokenized_as_in_transformers(load, name):
    family = load(name)
    messages = [
        {"role": "user", "content": "<think>a</think> <tool_call> <arg_key> <｜tool▁sep｜>"}
    ]
    expected = family.tokenizer.hf_tokenizer.apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert family.render(messages).tokens.tolist() == expected["input_ids"]


@pytest.mark.parametrize("name", ["granite", "deepseekv3_v3", "phi4_mini", "lfm2"])
def test_calls_that_a_template_ignores_are_written_with_their_tokens(load, name):
    family, message = load(name), turn([("edit", "{}")])
    token = family.tokenizer.added[family.formats.tool_format.bot_token]
    before, after = (
        family.render(messages, tools=TOOLS).tokens.count(token)
        for messages in (ASK, [*ASK, message, *results(message)])
    )
    assert after == before + 1


@pytest.mark.parametrize("name", ["smollm2", "deepseekv3_v6"])
def test_a_prompt_of_ours_has_the_tools_before_the_system_text(load, name):
    text = load(name).text([{"role": "system", "content": "It is Monday."}, *ASK], tools=TOOLS)
    assert text.index("About edit_all.") < text.index("It is Monday.")


def test_gemma_goes_on_after_a_result_though_text_came_before_the_call(load):
    message = turn([("edit", "{}")], content="Let me see.")
    text = load("gemma4_v10").text([*ASK, message, *results(message)], tools=TOOLS)
    assert "Let me see." in text
    assert text.endswith("<tool_response|>")


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("qwen3_coder", "<tool_call>"),
        ("qwen2_5_vl", "<tool_call>"),
        ("gemma4", "<|tool_call>"),
        ("deepseekv4_1_flash", "｜DSML｜"),
        ("gptoss", None),
    ],
)
def test_tool_choice_none_bans_the_token_that_begins_calls(load, name, tag):
    family = load(name)
    banned = family.render(tools=TOOLS, tool_choice="none").banned_tokens
    assert banned == ((family.tokenizer.added[tag],) if tag else ())
    assert not family.render(tools=TOOLS).banned_tokens


def test_a_loaded_tool_is_typed_and_can_be_forced_but_is_not_in_the_prompt(load):
    family, fields = load("qwen3_coder"), {"tools": TOOLS[:1], "loaded_tools": TOOLS[1:]}
    calls = [("edit_all", {"count": 12, "digits": "12"})]
    text = family.written(turn(calls), TOOLS)
    assert "edit_all" not in family.text(**fields)
    assert calls_of(family.answer(family.render(**fields), text)) == calls
    assert family.allows(family.render(**fields, tool_choice=TOOLS[1]), text)
