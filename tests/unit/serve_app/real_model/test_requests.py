"""What is accepted, what is refused, and that replies follow OpenAI's published schemas."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests.support.models import REAL_MODEL

V, L = 49152, 8192
CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
BASE = {
    CHAT: {"model": REAL_MODEL, "messages": HELLO, "max_tokens": 3, "temperature": 0},
    COMPLETE: {"model": REAL_MODEL, "prompt": "Hello", "max_tokens": 3, "temperature": 0},
    RESPOND: {"model": REAL_MODEL, "input": "Hello", "max_output_tokens": 3, "temperature": 0},
    "/tokenize": {},
    "/detokenize": {},
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "A"}


def post(server, path, **changes):
    return server.http.post(path, content=json.dumps(BASE[path] | changes))


def choices(response):
    return response.raise_for_status().json()["choices"]


def user(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


REFUSED = [
    *((COMPLETE, {"prompt": empty}, "prompt") for empty in ("", [""], [], [[]], None)),
    *((COMPLETE, {"prompt": bad}, "prompt") for bad in ([V], [-2], [1.5], [True], 7, {"a": 1})),
    (COMPLETE, {"prompt": [[5], [2**70]]}, "prompt"),
    (COMPLETE, {"logit_bias": {str(V + 3): 1}}, "logit_bias"),
    (COMPLETE, {"logit_bias": {"cat": 1}}, "logit_bias"),
    (COMPLETE, {"logit_bias": {"5": 1000}}, "logit_bias"),
    (COMPLETE, {"stop_token_ids": [V]}, "stop_token_ids"),
    (COMPLETE, {"max_tokens": L}, "max_tokens"),
    (COMPLETE, {"min_tokens": 9}, "min_tokens"),
    (COMPLETE, {"logprobs": 21}, "logprobs"),
    (COMPLETE, {"best_of": 3}, "best_of"),
    (COMPLETE, {"suffix": "end"}, "suffix"),
    (COMPLETE, {"use_beam_search": True, "presence_penalty": 1}, "presence_penalty"),
    (COMPLETE, {"length_penalty": 2}, "length_penalty"),
    (COMPLETE, {"prompt_embeds": "AAAA"}, "prompt_embeds"),
    *(
        (CHAT, {name: value}, name)
        for name, value in [
            ("temperature", -1),
            ("temperature", "hot"),
            ("top_p", 1.5),
            ("top_k", -2),
            ("min_p", 2),
            ("n", 0),
            ("n", 10**6),
            ("seed", 2**64),
            ("max_tokens", 0),
            ("max_tokens", 1.5),
            ("presence_penalty", 3),
            ("repetition_penalty", 0),
            ("stop", 5),
            ("stream", "yes"),
            ("top_logprobs", 2),
            ("messages", []),
            ("functions", [TOOL["function"]]),
            ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
            ("chat_template_kwargs", {"messages": []}),
            ("tool_choice", "named"),
            ("tool_choice", TOOL),
            ("tool_choice", "required"),
            ("response_format", {"type": "json_schema"}),
            ("chat_template", "{{ 1 }}"),
        ]
    ),
    (CHAT, user([{"type": "image_url", "image_url": {"url": "x"}}]), "messages[0].content"),
    (CHAT, user(None), "messages[0].content"),
    (CHAT, user("a", role="user<|im_end|>"), "messages[0].role"),
    (CHAT, user("a", tool_calls=[TOOL]), "messages[0].tool_calls"),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (CHAT, {"tools": [TOOL | {"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
    (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (COMPLETE, {"tools": [TOOL]}, "tools"),
    (RESPOND, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPOND, {"tools": [{"type": "local_shell"}]}, "tools[0].type"),
    (RESPOND, {"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
    (
        RESPOND,
        {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
        "input[0].content",
    ),
    (RESPOND, {"text": {"format": {"type": "xml"}}}, "text.format"),
    (RESPOND, {"reasoning": {"effort": 3}}, "reasoning.effort"),
    (RESPOND, {"temperature": 3}, "temperature"),
    (RESPOND, {"truncation": "middle"}, "truncation"),
    (RESPOND, {"input": [CALL, CALL | {"call_id": "c"}, OUTPUT | {"call_id": "b"}]}, "input"),
    (CHAT, user("a", role="assistant", tool_calls=[TOOL] * 16_385), "messages"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
]


@pytest.mark.parametrize(("path", "changes", "param"), REFUSED, ids=lambda value: f"{value}"[:40])
def test_a_bad_request_gets_a_400_that_names_the_field(server, path, changes, param):
    response = post(server, path, **changes)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert param in error["message"] or param == "max_tokens"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe\x00", b'{"prompt": "\\ud800"}', b'{"n": NaN}', b"[" * 9999],
)
def test_a_body_that_is_not_a_json_object(server, body):
    assert server.http.post(COMPLETE, content=body).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_is_refused_before_any_stream(server, stream):
    response = post(server, COMPLETE, prompt=[5] * (L + 5), stream=stream)
    assert response.status_code == 400
    assert all(str(number) in response.json()["error"]["message"] for number in (L, L + 5))


def test_unknown_models_routes_and_methods(server):
    responses = post(server, CHAT, model="gpt-4"), server.http.get("/v2"), server.http.get(CHAT)
    assert [response.status_code for response in responses] == [404, 404, 405]
    assert all(response.json()["error"]["message"] for response in responses)
    assert server.client.models.retrieve(REAL_MODEL).id == server.client.models.list().data[0].id


def test_a_null_is_the_same_as_leaving_a_field_out(server):
    nulls = dict.fromkeys(
        ["temperature", "top_p", "stop", "n", "logit_bias", "tools", "max_tokens"]
    )
    bare = server.http.post(COMPLETE, json={"prompt": "Hello", "seed": 1})
    assert choices(post(server, COMPLETE, seed=1, **nulls)) == choices(bare)
    assert choices(post(server, CHAT, **nulls | {"seed": None, "top_k": 1}))[0]["message"][
        "content"
    ]


def test_fields_that_do_not_change_the_answer_are_accepted(server):
    harmless = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": False,
        "prompt_cache_key": "k",
        "service_tier": "auto",
        "never_heard_of": [1],
        "tools": [],
        "response_format": {"type": "text"},
        "max_tokens": 3.0,
    }
    assert choices(post(server, CHAT, **harmless)) == choices(post(server, CHAT))


def test_text_parts_and_the_developer_role(server):
    roles = "system", "user", "assistant", "tool", "user"
    plain = [{"role": role, "content": "Be brief."} for role in roles]
    parts = [{"type": "text", "text": text} for text in ("Be ", "brief.")]
    split = [{"role": role, "content": parts} for role in ("developer", *roles[1:])]
    tokens = [post(server, "/tokenize", messages=m).json()["tokens"] for m in (plain, split)]
    assert tokens[0] == tokens[1]
    assert choices(post(server, CHAT, messages=split)) == choices(
        post(server, CHAT, messages=plain)
    )


def test_results_in_any_order_give_one_prompt_in_every_api(server):
    calls = [{"id": id_, "function": {"name": "f", "arguments": "{}"}} for id_ in "ab"]
    results = [{"role": "tool", "tool_call_id": id_, "content": id_ * 9} for id_ in "ba"]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
    tokens = post(server, "/tokenize", messages=messages).json()["tokens"]
    text = post(server, "/detokenize", tokens=tokens).json()["prompt"]
    assert text.index("a" * 9) < text.index("b" * 9)
    post(server, COMPLETE, prompt=tokens)
    outputs = [OUTPUT | {"call_id": id_, "output": id_ * 9} for id_ in "ba"]
    items = [*HELLO, CALL, CALL | {"call_id": "b"}, *outputs]
    for body in {"messages": messages}, {"input": items}:
        explained = server.http.post("/v1/cache/explain", json=body).json()
        assert explained["cached_tokens"] == (len(tokens) - 1) // 16 * 16


def test_truncation_in_both_apis_and_where_an_edit_is_reported(server):
    roles = ["user", "assistant"] * 200 + ["user"]
    messages = [{"role": role, "content": f"{n} " + "word " * 30} for n, role in enumerate(roles)]
    asked = {"truncation": "auto", "max_output_tokens": L - 300, "stop": list("aeiou")}
    assert post(server, RESPOND, input=messages).status_code == 400
    usage = post(server, RESPOND, input=messages, **asked).json()["usage"]
    assert 120 < usage["input_tokens"] <= 300
    messages[-2]["content"] = messages[-2]["content"].replace("word", "ward")
    asked["max_tokens"] = asked.pop("max_output_tokens")
    assert post(server, CHAT, messages=messages, **asked).json()["cache"]["message"] in (398, 399)


def test_a_refusal_in_the_history_is_the_assistants_text(server):
    said, refused = ({"role": "assistant", name: "No."} for name in ("content", "refusal"))
    replies = [post(server, "/tokenize", messages=[*HELLO, m]).json() for m in (said, refused)]
    assert replies[0] == replies[1]


def test_detokenize_bounds_its_reply(server):
    (token, *_) = post(server, "/tokenize", prompt="-" * 640).json()["tokens"]
    assert "16777216 bytes" in post(server, "/detokenize", tokens=[token] * 600_000).text


def test_a_conversation_of_one_assistant_message(server):
    assert post(server, CHAT, **user("Hi", role="assistant")).status_code == 200


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(server, encoding):
    text = json.dumps(BASE[CHAT], indent=2).replace("\n", "\r\n")
    response = server.http.post(CHAT, content=text.encode(encoding))
    assert "content-type" not in response.request.headers
    assert choices(response) == choices(server.http.post(CHAT, json=BASE[CHAT]))


def with_nullable(schema):
    """The description is OpenAPI 3.1, but still marks some fields with 3.0's `nullable`."""
    if isinstance(schema, list):
        return list(map(with_nullable, schema))
    if not isinstance(schema, dict):
        return schema
    converted = {key: with_nullable(value) for key, value in schema.items()}
    return {"anyOf": [converted, {"type": "null"}]} if schema.get("nullable") is True else converted


def test_replies_follow_openais_schemas(server, shared_data):
    components = json.loads(shared_data("openai_openapi.json").read_bytes())["components"]
    root = {"components": {"schemas": with_nullable(components["schemas"])}}

    def check(name, reply):
        Draft202012Validator(root | {"$ref": f"#/components/schemas/{name}"}).validate(reply)

    rich = {"n": 2, "logprobs": True, "top_logprobs": 2}
    for options in {}, rich:
        check("CreateChatCompletionResponse", post(server, CHAT, **options).json())
    for options in {}, {"n": 2, "logprobs": 2}:
        check("CreateCompletionResponse", post(server, COMPLETE, **options).json())
    stream = post(server, CHAT, stream=True, stream_options={"include_usage": True}, **rich)
    events = stream.text.strip().split("\n\n")[:-1]
    assert len(events) >= 3
    for event in events:
        check("CreateChatCompletionStreamResponse", json.loads(event.removeprefix("data: ")))
    forced = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    check("CreateChatCompletionResponse", post(server, CHAT, **forced, max_tokens=40).json())
    forced |= {"tools": [{"type": "function", "name": "f"}], "max_output_tokens": 40}
    for options in {}, forced:
        check("Response", post(server, RESPOND, **options).json())
        for event in post(server, RESPOND, stream=True, **options).text.strip().split("\n\n"):
            check("ResponseStreamEvent", json.loads(event.partition("data: ")[2]))
    check("ListModelsResponse", server.http.get("/v1/models").json())
    for bad in {"model": "other"}, {"top_p": 2}:
        check("ErrorResponse", post(server, CHAT, **bad).json())
