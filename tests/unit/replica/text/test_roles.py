"""System messages, reasoning effort and prefills, on TRL's published templates."""

import re
from functools import cache

import pytest

from replica.errors import RequestError
from replica.model_config.files import ModelFiles
from replica.text.messages import Chat
from replica.text.template.chat_template import ChatTemplate
from replica.text.template.effort import EFFORTS
from replica.text.tokenizer import Tokenizer
from tests.support.every_template import some_or_slow
from tests.support.schemas import ADD
from tests.support.templates import save_family

ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(name, tools_first=False):
        tokenizer = Tokenizer(ModelFiles(str(save_family(tmp_path_factory.mktemp(name), name))))
        return ChatTemplate(tokenizer, tools_first=tools_first), tokenizer.hf_tokenizer

    return load


def conversation(roles):
    """A `c` is an assistant's call, and the `t` after it its result."""
    messages = [{"role": ROLES[role], "content": f"Text{n}."} for n, role in enumerate(roles)]
    for n in (n for n, role in enumerate(roles) if role == "c"):
        call = {"id": f"call{n}", "function": {"name": "add", "arguments": '{"a": 1}'}}
        messages[n] |= {"content": "", "tool_calls": [call]}
        messages[n + 1]["tool_call_id"] = call["id"]
    return messages


@pytest.mark.parametrize(
    "name", some_or_slow("gemma", "gptoss", "qwen3_8", "mistral_large_4", "deepseekv3", "smolvlm")
)
def test_no_message_is_lost_refused_or_moved(load, name):
    template, _ = load(name)
    # As Codex and Claude Code begin, and then every place that a system message may have.
    for roles in "ssuu", "sus", "susctsctusasuau", "ssuasau", "uctuct":
        messages = conversation(roles)
        shown = re.findall(r"Text\d+\.", template.render(Chat(messages=messages, tools=[ADD])))
        sent = [message["content"] for message in messages if message["content"]]
        if name.startswith("mistral"):  # the older ones move the leading text to the last question
            leading = len(roles) - len(roles.lstrip("s"))
            assert set(shown) == set(sent)
            shown, sent = [text for text in shown if text in sent[leading:]], sent[leading:]
        assert shown == sent, roles


@pytest.mark.parametrize("name", some_or_slow("qwen3_coder", "gptoss", "glm5"))
def test_tools_first_makes_prompts_with_other_system_texts_share_their_tools(load, name):
    (usual, _), (template, _) = load(name), load(name, tools_first=True)
    tool = {"type": "function", "function": ADD["function"] | {"description": "A tool."}}
    for roles in "su", "ssuu", "susct":
        chat = Chat(messages=conversation(roles), tools=[tool])
        text, before = template.render(chat), usual.render(chat)
        assert text.index("A tool.") < text.index("Text0.")
        assert sorted(re.findall(r"Text\d", text)) == sorted(re.findall(r"Text\d", before))
        assert text == before or before.index("A tool.") > before.index("Text0.")
    without_tools = Chat(messages=conversation("su"))
    assert template.render(without_tools) == usual.render(without_tools)


def test_a_template_that_takes_system_messages_anywhere_gets_them_as_they_are(load):
    template, hf_tokenizer = load("qwen3")
    messages = conversation("ssuusasu")
    expected = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert template.encode(Chat(messages=messages)) == expected["input_ids"]


def test_a_reminder_in_a_tool_loop_does_not_make_the_template_drop_its_reasoning(load):
    messages = conversation("sucts")
    messages[2]["reasoning_content"] = "A thought."
    assert "A thought." in load("qwen3_5_think")[0].render(Chat(messages=messages, tools=[ADD]))


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "low", {"enable_thinking": True}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("deepseekv3_v5", "auto", {"thinking": True}),
        ("mistral_medium_3_5", "auto", {"reasoning_effort": "high"}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("gptoss", "max", {"reasoning_effort": "high"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("glm5_3", "medium", {"reasoning_effort": "high"}),
    ],
)
def test_effort_becomes_what_the_template_reads(load, name, effort, variables):
    (template, hf_tokenizer), messages = load(name), conversation("u")
    default, expected = (
        hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, **given)["input_ids"]
        for given in ({}, variables)
    )
    assert template.encode(Chat(messages=messages, reasoning_effort=effort)) == expected != default


@pytest.mark.parametrize("name", some_or_slow("qwen3_8", "mistral_large_4"))
def test_every_effort_is_accepted(load, name):
    for effort in EFFORTS:
        chat = Chat(messages=conversation("u"), reasoning_effort=effort)
        assert "Text0." in load(name)[0].render(chat)


def test_the_templates_own_variable_wins_and_an_unknown_effort_is_refused(load):
    template, messages, off = load("qwen3")[0], conversation("u"), {"enable_thinking": False}
    chat = Chat(messages=messages, reasoning_effort="high", chat_template_kwargs=off)
    assert template.render(chat).endswith("</think>\n\n")
    with pytest.raises(RequestError, match=r"one of none, .*max, not 'hihg'"):
        template.render(Chat(messages=messages, reasoning_effort="hihg"))


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma"])
@pytest.mark.parametrize("prefill", ["It is", "1 <", "Well: "])
def test_a_prefill_is_continued_as_in_transformers(load, name, prefill):
    template, hf_tokenizer = load(name)
    messages = [*conversation("u"), {"role": "assistant", "content": prefill}]
    expected = hf_tokenizer.apply_chat_template(messages, continue_final_message=True)
    chat = Chat(messages=messages, continue_final_message=True)
    assert template.encode(chat) == expected["input_ids"]
