"""Each family's reasoning: set apart, sent back, and before a constrained answer."""

import pytest

from tests.support.schemas import ADD, record
from tests.unit.replica.text.formats.family import ASK, calls_of, results, turn

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
NEXT = "<|end|><|start|>assistant"
# What a model writes before its answer, after its template's generation prompt.
SECTIONS = {
    "olmo3_think": "Hm.</think>\n\n",
    "seed_oss": "<seed:think>Hm.</seed:think>",
    "gemma4_v10": "<|channel>thought\nHm.\n<channel|>",
    "mistral_large_4": "[THINK]Hm.[/THINK]",
    "glm4moe": "\n<think>Hm.</think>\n",
    "lfm2_2_5": "<think>Hm.</think>",
    "gptoss": f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final<|message|>",
    "muse_spark": " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>",
}


@pytest.mark.parametrize("name", SECTIONS)
def test_reasoning_is_set_apart_and_reaches_the_template_again(load, name):
    family, section = load(name), SECTIONS[name]
    for tools in [], [ADD]:
        choice = family.answer(family.render(tools=tools, **THINKING), f"{section}Yes.")
        assert (choice.reasoning_content, choice.text) == ("Hm.", "Yes.")
    message = turn([("add", "{}")], reasoning_content="Hm.")
    assert (
        family.text([*ASK, message, *results(message)], tools=[ADD], **THINKING).count("Hm.") == 1
    )

    form = {"type": "json_schema", "json_schema": {"schema": record()}}
    rendered = family.render(response_format=form, **THINKING)
    assert family.allows(rendered, section + "{}")
    assert not family.allows(rendered, section + "Yes.")


def test_olmos_next_prompt_goes_on_from_its_answer(load):
    family = load("olmo3_think")
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert family.text([*ASK, answer, *ASK]).startswith(family.text() + "Hm.</think>\n\nYes.")


def test_gpt_oss_may_speak_before_its_call_which_ends_the_turn(load):
    family = load("gptoss")
    text = f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
    text += '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1, "b": 2}'
    rendered = family.render(tools=[{"function": ADD["function"] | {"strict": True}}])
    choice = family.answer(rendered, text + "<|call|>")
    assert (choice.reasoning_content, choice.text) == ("Hm.", "Wait.")
    assert calls_of(choice) == [("add", {"a": 1, "b": 2})]
    assert rendered.stop_tokens == (family.tokenizer.added["<|call|>"],)
    assert family.allows(rendered, text)


@pytest.mark.parametrize(
    ("name", "prefill", "output", "reasoning", "content"),
    [
        ("qwen3_8", "It is", " so.</think>", "", " so.</think>"),
        ("qwen3_8", "Write <think>", " so.", "", " so."),
        ("olmo3_think", "<think>It is", " so.</think>Yes.", " so.", "Yes."),
        ("olmo3_think", "<think>Hm.</think>It is", " so.", "", " so."),
        ("gptoss", "It is", " so.", "", " so."),
    ],
)
def test_a_prefill_is_reasoning_only_if_it_left_a_section_open(
    load, name, prefill, output, reasoning, content
):
    family, messages = load(name), [*ASK, {"role": "assistant", "content": prefill}]
    choice = family.answer(family.render(messages, continue_final_message=True), output)
    assert (choice.reasoning_content, choice.text) == (reasoning, content)


@pytest.mark.parametrize("tag", ["<think>", "</think>"])
def test_the_users_last_words_do_not_decide_the_mode(load, tag):
    def mode(name, **fields):
        messages = [{"role": "user", "content": tag}]
        return load(name).render(messages, tools=[ADD], **fields).parser_config.reasoning

    assert mode("qwen3") == mode("deepseekv3_v6", add_generation_prompt=False) == "optional"
    assert mode("qwen3_8") == "started"
