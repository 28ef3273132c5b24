"""Whatever a format's grammar allows is parsed into arguments that `jsonschema` accepts."""

import json

import pytest
from jsonschema import Draft202012Validator as Validator

from replica import LLM
from replica.errors import RequestError
from replica.text.messages import TextGrammar
from tests.support.schemas import ADD, SCHEMAS, SMALL, record, text
from tests.support.templates import save_family
from tests.unit.replica.text.formats.family import (
    ASK,
    NO_THINKING,
    ONE_OF_EACH,
    calls_of,
    function,
    turn,
)

NOT_JSON = ["qwen3_coder", "glm5", "deepseekv4_1_flash", "gemma4_v10", "olmo3_instruct"]
NULL = {"type": "null"}
AMBIGUOUS = [
    record(a={"type": ["string", "null"]}, b={"type": ["string", "integer", "boolean"]}, c={}),
    record(a={"anyOf": [text(maxLength=2), SMALL | {"minimum": 100}]}),
    record(a={"anyOf": [text(), {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 3}]}),
    record(a={"enum": ["1", 2, "null", "", " a\n", True, [1, {"b": "c"}], {"d": None}]}),
    record(a=text(minLength=1, maxLength=2), b=text(pattern=r"^\d/[a-c]$|^x"), c=text(maxLength=0)),
    record(a=record(b={"const": "</parameter></function></arg_value></tool_call>"})),
    record(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"anyOf": [text(maxLength=4), NULL]}}},
    {"anyOf": [record(k={"const": "a"}, v=text(maxLength=4)), record(k={"const": "b"}, v=SMALL)]},
    {
        "allOf": [
            {"properties": {"a": SMALL}},
            {"properties": {"a": {"minimum": 100}}, "required": ["a"]},
        ]
    },
    {
        "type": "object",
        "properties": {"a": SMALL, "b": False},
        "additionalProperties": text(maxLength=2),
    },
    record(
        **{name: text(format=name) for name in ("date", "time", "email", "ipv4", "ipv6", "uuid")}
    ),
    record(**{"a b": SMALL, "é-1": SMALL}) | {"required": [], "minProperties": 1},
    {
        "patternProperties": {"^a": SMALL},
        "required": ["ab"],
        "minProperties": 2,
        "maxProperties": 3,
    },
]
OTHERS = [s if "properties" in s else record(a=s) for s in SCHEMAS if "quoted" not in str(s)]


def check_walks(family, schema, count):
    tools = [function("f", schema)]
    rendered = family.render(tools=tools, tool_choice="required", **NO_THINKING)
    outputs = list(family.walks(rendered, count))
    assert outputs, schema
    for tokens in outputs:
        choice, written = family.answer(rendered, tokens), family.tokenizer.decode(tokens)
        assert (choice.finish_reason, choice.text) == ("tool_calls", ""), written
        for _, arguments in calls_of(choice):
            validator = Validator(schema, format_checker=Validator.FORMAT_CHECKER)
            assert validator.is_valid(arguments), (schema, written, arguments)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_forced_calls_are_valid(load, name):
    check_walks(load(name), record(a=SMALL, b=text(maxLength=9)) | {"required": ["b"]}, 4)


@pytest.mark.parametrize("name", NOT_JSON)
def test_values_that_a_format_writes_alike_are_valid(load, name):
    for schema in AMBIGUOUS:
        check_walks(load(name), schema, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NOT_JSON, "seed_oss", "laguna"])
def test_calls_are_valid_under_many_schemas(load, name):
    for schema in *AMBIGUOUS, *OTHERS:
        check_walks(load(name), schema, 4)


@pytest.mark.parametrize("name", NOT_JSON)
def test_each_branch_of_a_union_can_be_written(load, name):
    family, items = load(name), {"type": "array", "items": SMALL}
    union = {"anyOf": [text(maxLength=8), SMALL, items, record(b=SMALL), {"type": "boolean"}, NULL]}
    tools = [function("f", record(a=union), strict=True)]
    rendered = family.render(tools=tools, **NO_THINKING)
    for value, valid in [
        *((value, True) for value in ("nul", "", 12, [1, 2, 3, 4], {"b": 1}, True, None)),
        *((value, False) for value in ("too long a text", 121, ["a"], {"c": 1})),
    ]:
        written = family.written(turn([("f", {"a": value})]), tools, **NO_THINKING)
        assert family.allows(rendered, written) == valid, written
        assert not valid or calls_of(family.answer(rendered, written)) == [("f", {"a": value})]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_under_auto_only_a_strict_tools_arguments_are_constrained(load, name):
    family, form = load(name), load(name).formats.tool_format
    tools = [
        function("add", ADD["function"]["parameters"], strict=True),
        function("free", record()),
    ]
    rendered = family.render(tools=tools, **NO_THINKING)
    narrowed = {"allowed_tools": {"mode": "auto", "tools": tools[:1]}}

    def written(name, **arguments):
        return family.written(turn([(name, arguments)], content="Hm."), tools, **NO_THINKING)

    assert family.allows(rendered, family.formats.reasoning_format.answer + "It is 3 < 4.")
    assert family.allows(rendered, written("add", a=1, b=2))
    assert family.allows(rendered, written("free", any="thing", n=[1]))
    assert not family.allows(rendered, written("add", a=1, b=3))
    rendered = family.render(tools=tools, tool_choice=narrowed, **NO_THINKING)
    assert family.allows(rendered, written("add", a=1, b=2)), form.name
    assert not family.allows(rendered, written("free", a=1))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("granite", '<tool_call>[{"name": "f", "arguments": {"a": VALUE}}]'),
        (
            "qwen3_coder",
            "<function=f>\n<parameter=a>\nVALUE\n</parameter>\n</function>\n</tool_call>",
        ),
        ("phi4_mini", '<|tool_call|>{"name": "f", "arguments": {"a": VALUE}}<|/tool_call|>'),
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": VALUE}'),
    ],
)
def test_a_spelling_that_only_models_use_is_parsed_and_constrained(load, name, call):
    family = load(name)
    rendered = family.render(tools=[function("f", record(a=SMALL), strict=True)])
    assert calls_of(family.answer(rendered, call.replace("VALUE", "7"))) == [("f", {"a": 7})]
    assert family.allows(rendered, call.replace("VALUE", "7"))
    assert not family.allows(rendered, call.replace("VALUE", "700"))


@pytest.mark.parametrize("name", [*NOT_JSON, "qwen2_5", "gptoss"])
def test_a_custom_tools_input_follows_its_grammar(load, name):
    family, tools = (
        load(name),
        [function("patch", record(input=text())), function("free", record())],
    )
    grammar = TextGrammar("lark", 'start: "Begin\\n" line+ "End"\nline: "+" /[^\\n]+/ "\\n"')
    rendered = family.render(tools=tools, input_grammars={"patch": grammar}, **NO_THINKING)
    for call, valid in [
        (("patch", {"input": 'Begin\n+a = "\\n"\n+12\nEnd'}), True),
        (("patch", {"input": "Begin\n-a\nEnd"}), False),
        (("free", {"input": "Any."}), True),
    ]:
        written = family.written(turn([call]), tools, **NO_THINKING)
        assert family.allows(rendered, written) == valid, written
        assert calls_of(family.answer(rendered, written)) == [call]
    with pytest.raises(RequestError, match="patch"):
        family.render(tools=tools, input_grammars={"patch": TextGrammar("lark", "start: other")})


def test_what_a_format_cannot_enforce_is_refused_only_in_a_strict_tool(load):
    family = load("qwen3_coder")
    for schema in record(**{"a>b": SMALL}), {"minProperties": 3}:
        assert family.render(tools=[function("f", schema)], tool_choice="required").grammar
        with pytest.raises(RequestError, match=r"strict tool f .* tool format"):
            family.render(tools=[function("f", schema, strict=True)])


def test_gpt_oss_gives_json_in_its_final_channel(load):
    family, schema = load("gptoss"), record(a=text())
    rendered = family.render(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    thought, final = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    )
    assert family.allows(rendered, f'{thought}{final}{{"a": "b"}}')
    assert not family.allows(rendered, '{"a": "b"}')
    choice = family.answer(rendered, f'{thought}{final}{{"a": "b"}}')
    assert (choice.reasoning_content, json.loads(choice.text)) == ("Hm.", {"a": "b"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3_coder"])
def test_an_engine_samples_valid_calls(tmp_path, name):
    llm = LLM(
        save_family(tmp_path, name),
        device="cpu",
        load_format="dummy",
        max_model_len=4096,
        kv_cache_tokens=8192,
    )
    (output,) = llm.chat(
        ASK, tools=[ADD], tool_choice=ADD, n=8, seed=0, max_tokens=400, progress=False
    )
    whole = [choice for choice in output.choices if choice.finish_reason == "tool_calls"]
    assert whole
    for choice in whole:
        Validator(ADD["function"]["parameters"]).validate(calls_of(choice)[0][1])
