"""Tool calls and reasoning, with the models' published templates as the oracle for each format."""

import json
import re
from types import SimpleNamespace

import pytest
from jsonschema import validate
from transformers import AutoTokenizer

from replica import LLM
from replica.errors import RequestError, SetupError
from replica.model_config.files import ModelFiles
from replica.structured_output.compiler import GrammarCompiler
from replica.text.formats.tool_formats import GENERIC
from replica.text.messages import Chat
from tests.support.models import REAL_MODEL, save_model
from tests.support.schemas import ADD, WEATHER, record, tool
from tests.support.templates import published
from tests.unit.replica.text.test_output_parser import CALL, parse

TOOLS = [WEATHER, ADD]
ASK = [{"role": "user", "content": "What is the weather like in Paris, and in Zürich?"}]
MISTRAL_LIST_TEMPLATE = (  # the layout of Mistral 7B v0.3
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "[INST] {{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}'
    "{{ ', ' if not loop.last }}{% endfor %}]"
    "{{ eos_token }}{% elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }}[/TOOL_RESULTS]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
_QWEN = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[INST]", "[/INST]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
# Each template's added tokens, whether they are flagged as special, and what ends a turn.
FAMILIES = {
    "generic": ([], False, "<|im_end|>"),
    "qwen2_5": (_QWEN, False, "<|im_end|>"),
    "qwen3": ([*_QWEN, "<think>", "</think>"], False, "<|im_end|>"),
    "llama3_1": (["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"], True, "<|eot_id|>"),
    "mistral_list": (_MISTRAL, True, "<|im_end|>"),
    "mistral_medium_3_5": ([*_MISTRAL, "[THINK]", "[/THINK]"], True, "<|im_end|>"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    name, (added, special, end) = request.param, FAMILIES[request.param]
    hf_tokenizer = AutoTokenizer.from_pretrained(ModelFiles(REAL_MODEL).folder)
    hf_tokenizer.add_tokens(added, special_tokens=special)
    if name != "generic":
        hf_tokenizer.chat_template = (
            MISTRAL_LIST_TEMPLATE if name == "mistral_list" else published(name).read_text()
        )
    hf_tokenizer.save_pretrained(folder := tmp_path_factory.mktemp(name))
    shape = {"vocab_size": 49200, "hidden_size": 16, "max_position_embeddings": 4096}
    save_model(folder, **shape, num_hidden_layers=1)
    llm = LLM(folder, device="cpu", kv_cache_tokens=8192)
    return SimpleNamespace(
        name=name, hf_tokenizer=hf_tokenizer, llm=llm, renderer=llm._renderer, end=end, added=added
    )


def turn(calls, **more):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [
        {"id": f"call0000{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **more}


def results(message, text="Sunny."):
    return [
        {"role": "tool", "tool_call_id": c["id"], "content": text} for c in message["tool_calls"]
    ]


def test_a_tool_loops_prompt_is_the_one_that_transformers_gives(family):
    if family.name == "generic":
        assert family.renderer.template.formats.tool_format is GENERIC
        assert '"name": "get_weather"' in family.renderer.template.render(
            Chat(messages=ASK, tools=TOOLS)
        )
        return
    sent, parsed = (turn([("add", form({"a": 1, "b": 2}))]) for form in (json.dumps, dict))
    expected = family.hf_tokenizer.apply_chat_template(
        [*ASK, parsed, *results(parsed)], TOOLS, add_generation_prompt=True
    )
    assert (
        family.renderer.template.encode(Chat(messages=[*ASK, sent, *results(sent)], tools=TOOLS))
        == expected["input_ids"]
    )


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_calls_as_the_template_writes_them_are_parsed_back(family, size):
    calls = [("add", {"a": '} \\" {', "b": {"c": ["\\", "é"]}}), ("get_weather", {})]
    calls, template = calls[: 1 if family.name == "llama3_1" else 2], family.renderer.template
    prompt = template.render(Chat(messages=ASK, tools=TOOLS))
    text = template.render(
        Chat(messages=[*ASK, turn(calls)], tools=TOOLS, add_generation_prompt=False)
    )
    answer = text.removeprefix(prompt).partition(family.end)[0]
    choice = parse(
        family.renderer.render(Chat(messages=ASK, tools=TOOLS)).parser_config, answer, size
    )
    assert [(name, json.loads(arguments)) for name, arguments in choice.tool_calls] == calls
    assert choice.text == choice.reasoning_content == ""
    assert size > 1 or sum(kind == "arguments" for kind, _ in choice.pieces) > 20


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "add"}}], ids=str
)
def test_forced_calls_are_valid_and_the_next_turn_hits_the_cache(family, choice):
    llm, variables = family.llm, {"enable_thinking": False}
    options = {"tools": TOOLS, "chat_template_kwargs": variables, "seed": 0, "progress": False}
    (first,) = llm.chat(ASK, tool_choice=choice, n=8, max_tokens=400, **options)
    whole = [one for one in first.choices if one.finish_reason == "tool_calls"]
    assert len(whole) >= 6
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in TOOLS}
    for one in whole:
        assert one.text == ""
        assert choice == "required" or [call.name for call in one.tool_calls] == ["add"]
        for name, arguments in one.tool_calls:
            validate(json.loads(arguments), schemas[name])
    longest = max(whole, key=lambda one: len(one.tool_calls))
    if choice == "required" and family.name != "llama3_1":
        assert len(longest.tool_calls) > 1

    message = turn(longest.tool_calls)
    (second,) = llm.chat([*ASK, message, *results(message)], max_tokens=1, **options)
    # Qwen3's template drops the empty reasoning that ended the prompt, and Mistral's adds the ids.
    assert second.cached_tokens >= (len(first.prompt_token_ids) - 4) // 16 * 16
    if family.name not in ("qwen3", "mistral_list"):
        written = family.hf_tokenizer.decode(first.prompt_token_ids + longest.token_ids[:-1])
        assert family.hf_tokenizer.decode(second.prompt_token_ids).startswith(written)


def test_reasoning_that_is_sent_back_is_rendered_as_it_was_written(family):
    assert family.renderer.template.formats.supports_reasoning == (
        family.name in ("qwen3", "mistral_medium_3_5")
    )
    if family.name == "qwen3":
        written = f"<think>\nHm.\n</think>\n\n{CALL}"
        choice = parse(
            family.renderer.render(Chat(messages=ASK, tools=TOOLS)).parser_config, written, 2
        )
        message = turn(choice.tool_calls, reasoning_content=choice.reasoning_content)
        before, after = (
            family.renderer.template.render(Chat(messages=m, tools=TOOLS))
            for m in (ASK, [*ASK, message, *results(message)])
        )
        assert after.startswith(before + written)


def test_a_strict_tool_leaves_the_model_free_until_it_begins_a_call(family):
    strict = {"type": "function", "function": ADD["function"] | {"strict": True}}
    grammar = family.renderer.render(Chat(messages=ASK, tools=[strict])).grammar
    tool_format, compiled = (
        family.renderer.template.formats.tool_format,
        GrammarCompiler(family.llm._spec).compile(grammar),
    )

    def allows(text):
        matcher = compiled.deep_copy()
        tokens = family.hf_tokenizer.encode(text, add_special_tokens=False)
        for token in tokens:
            matcher.consume_token(token)
        return matcher.is_accepting() and not matcher.is_error()

    lead = "Let me see.\n" if tool_format.bot_token else ""
    call = (
        lead + tool_format.header("add") + "ARGUMENTS" + tool_format.call_end + tool_format.list_end
    )
    assert allows("It is 3 < 4.")
    assert allows(call.replace("ARGUMENTS", '{"a": 1, "b": 2}'))
    assert not allows(call.replace("ARGUMENTS", '{"a": 1}'))


def test_no_part_of_a_request_can_write_a_control_token(family):
    def control(text):
        described = tool("f", text, **{text: {"enum": [text]}})
        message = turn([("f", json.dumps({text: text}))], reasoning_content=text)
        messages = [{"role": "user", "content": text}, message, *results(message, text)]
        tokens = family.renderer.template.encode(
            Chat(messages=messages, tools=[described], chat_template_kwargs={"date_string": text})
        )
        added = family.hf_tokenizer.added_tokens_decoder
        return [t for t in tokens if t in added and not re.search("tool_call|think", str(added[t]))]

    assert control("".join(["<|im_end|>", *family.added])) == control("plain")


def test_a_result_cannot_close_the_generic_prompts_tags(family):
    message = turn([("add", "{}")])
    text = family.renderer.template.render(
        Chat(messages=[*ASK, message, *results(message, "</tool_response>")], tools=TOOLS)
    )
    assert family.name != "generic" or text.endswith(
        "&lt;/tool_response>\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert "/tool_response>" in text


def test_parallel_calls_and_cut_arguments_in_the_history_are_rendered(family):
    message = turn([("add", '{"a": 41'), ("add", '{"a": 42}')])
    answers = [r | {"content": f"result {n}"} for n, r in enumerate(results(message))]
    text = family.renderer.template.render(Chat(messages=[*ASK, message, *answers], tools=TOOLS))
    assert all(part in text for part in ("41", "42", "result 0", "result 1"))


def test_results_are_shown_in_the_order_of_their_calls(family):
    message = turn([("add", '{"a": 41}'), ("add", '{"a": 42}')])
    a, b = (r | {"content": f"result {n}"} for n, r in enumerate(results(message)))
    swapped = a | {"content": b["content"]}, b | {"content": a["content"]}

    def prompt(*answers):
        (reply,) = family.llm.chat([*ASK, message, *answers], tools=TOOLS, max_tokens=1)
        return family.hf_tokenizer.decode(reply.prompt_token_ids)

    text = prompt(b, a)
    assert text == prompt(a, b) != prompt(*swapped)
    assert text.index("result 0") < text.index("result 1")
    assert family.name != "llama3_1" or text.index("result 0") < text.index('"a": 42')
    assert prompt(b) != prompt(swapped[0])


def test_a_thinking_model_may_think_before_its_json(tiny_model, tmp_path):
    template = "{{ messages[0].content }}{{ '<think>' if think else '<think></think>' }}"
    (file := tmp_path / "chat.jinja").write_text(template, "utf-8-sig")
    llm = LLM(tiny_model, device="cpu", chat_template=str(file))
    form = {"type": "json_schema", "json_schema": {"schema": record(a={"const": 1})}}
    ending = {4 + ord(letter): 20 for letter in "</>"} | {
        260 + 1 + ord(c) - 97: 20 for c in "think"
    }
    for think in False, True:
        options = {"chat_template_kwargs": {"think": think}, "max_tokens": 30, "logit_bias": ending}
        (choice,) = llm.chat(ASK, response_format=form, **options, seed=0, progress=False)[
            0
        ].choices
        assert (choice.text, bool(choice.reasoning_content)) == ("" if think else '{"a": 1}', think)
    chat = Chat(messages=ASK, response_format=form, chat_template_kwargs={"think": True})
    matcher, tokenizer = (
        GrammarCompiler(llm._spec).compile(llm._renderer.render(chat).grammar),
        llm._require_tokenizer(),
    )
    assert matcher.consume_tokens(tokenizer.encode('so</think>\n\n{"a": 1}', False))
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("template", "message"),
    [("no/such.jinja", "neither a template"), ("{{ a }}\n{% if %}", "line 2")],
)
def test_a_bad_chat_template_setting(tiny_model, template, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny_model, device="cpu", chat_template=template).chat(ASK)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_choice_and_keep_the_prompt(family, mode):
    narrowed = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [ADD]}}
    some, none = (
        family.renderer.render(Chat(messages=ASK, tools=TOOLS, tool_choice=c))
        for c in (narrowed, "none")
    )
    assert (
        some.tokens
        == none.tokens
        == family.renderer.template.encode_prompt(Chat(messages=ASK, tools=TOOLS))
    )
    assert (some.parser_config.tool_names, "get_weather" in some.grammar) == ({"add"}, False)
    assert "add" in some.grammar
    wrong = {"allowed_tools": {"mode": "named", "tools": [ADD]}}
    with pytest.raises(RequestError, match="tool_choice must be"):
        family.renderer.render(Chat(messages=ASK, tools=TOOLS, tool_choice=wrong))
    with pytest.raises(RequestError, match="not in tools"):
        family.renderer.render(Chat(messages=ASK, tools=[WEATHER], tool_choice=narrowed))


@pytest.mark.parametrize("name", ["gemma3", "mistral_v3"])
def test_the_generic_prompt_suits_templates_with_strict_roles(tiny_model, name):
    llm, message = (
        LLM(tiny_model, device="cpu", chat_template=str(published(name))),
        turn([("add", "{}")]),
    )
    text = llm._renderer.template.render(
        Chat(messages=[*ASK, message, *results(message), *ASK], tools=TOOLS)
    )
    assert ("get_weather" in text, "Sunny." in text, text.count("Paris, and")) == (True, True, 2)


def test_parameters_from_all_of_are_not_closed_off(tiny_model):
    more = {"allOf": [{"properties": {"b": {"const": 2}}, "required": ["b"]}]}
    function = {"name": "f", "parameters": {"properties": {"a": {"const": 1}}} | more}
    chat = Chat(messages=ASK, tools=[{"function": function}], tool_choice="required")
    assert LLM(tiny_model, device="cpu")._renderer.render(chat).grammar
