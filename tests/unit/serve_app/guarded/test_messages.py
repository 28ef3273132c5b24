"""The key, errors and limits of /v1/messages, and its bodies at /v1/cache/explain."""

import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import pytest

from tests.support.serving.servers import eventually
from tests.unit.serve_app.guarded.conftest import KEY, QUEUE
from tests.unit.serve_app.guarded.test_guards import complete, no_free_slot

QUESTION = {"role": "user", "content": "the cat"}
SMALL = {"model": "tiny", "max_tokens": 1, "messages": [QUESTION]}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {}}


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def refusal(reply):
    assert reply.json()["type"] == "error"
    return reply.status_code, reply.json()["error"]["type"]


def test_either_header_may_hold_the_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for key, bearer in (KEY, "no"), ("no", KEY), ("no", "no"):
            headers = {"x-api-key": key, "authorization": f"Bearer {bearer}"}
            reply = stranger.post("/v1/messages", json=SMALL, headers=headers)
            assert reply.is_success == (KEY in (key, bearer))
        assert refusal(reply) == (401, "authentication_error")
        assert stranger.get("/v1/models", headers={"x-api-key": KEY}).is_success


def test_errors_have_anthropics_form_on_its_routes_only(server):
    post = server.http.post
    assert refusal(post("/v1/messages", json=SMALL | {"model": "x"})) == (404, "not_found_error")
    assert refusal(post("/v1/messages/batches", json={})) == (404, "not_found_error")
    assert refusal(server.http.get("/v1/messages/")) == (405, "invalid_request_error")
    assert refusal(post("/v1/messages/count_tokens", content="{")) == (400, "invalid_request_error")
    assert refusal(post("/v1/messages", content=b" " * (17 << 20))) == (413, "request_too_large")
    assert "type" not in post("/v1/messagesx", json={}).json()


@pytest.mark.slow
def test_overload_and_a_timeout_in_the_queue(server):
    with ThreadPoolExecutor(QUEUE) as pool, no_free_slot(server):
        queued = pool.submit(server.http.post, "/v1/messages", json=SMALL | {"stream": True})
        for _ in range(QUEUE - 1):
            pool.submit(complete, server)
        eventually(lambda: server.http.get("/fleet").json()["queued"] == QUEUE)
        assert refusal(server.http.post("/v1/messages", json=SMALL)) == (429, "rate_limit_error")
        assert refusal(queued.result()) == (503, "overloaded_error")
    server.wait_until_idle()


_STRAY_RESULT = [
    {"role": "assistant", "content": [CALL, CALL | {"id": "b"}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": i} for i in "abc"]},
]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n must"),
        ({"logit_bias": {"303": 1}}, "logit_bias"),
        ({"stop_sequences": ["a" * 2000]}, "stop_sequences"),
        ({"system": 5}, "system"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "content": []}]}, "messages"),
        ({"messages": [QUESTION, *_STRAY_RESULT], "system": "a"}, "messages[2]"),
        ({"messages": [QUESTION, {"role": "assistant", "content": [CALL]}]}, "tool calls"),
        (user(*[{"type": "tool_result", "tool_use_id": "a"}] * 16_385), "16384 tool_result"),
        (user("a"), "messages[0].content[0]"),
        (user({"type": "text", "text": 5}), "messages[0].content[0].text"),
        (user({"type": ["text"]}), "messages[0].content[0].type"),
        (user(CALL), "messages[0].content[0]"),
        (user({"type": "image"}), "messages[0].content[0].image: Could not process image"),
        (user({"type": "tool_result"}), "messages[0].content[0].tool_use_id"),
        (user({"type": "text", "text": "a", "cache_control": {"ttl": "2h"}}), "cache_control.ttl"),
        ({"tools": [SEARCH, TOOL | {"name": "a b"}]}, "tools[1].name"),
        ({"tools": [TOOL, TOOL]}, "tools[1].name"),
        ({"tools": [{"name": "f", "parameters": {}}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "server tool"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "tool_choice"),
        ({"output_config": {"effort": "utmost"}}, "output_config.effort"),
        ({"output_format": {"type": "json_schema", "schema": {"type": "x"}}}, "output_format"),
        ({"response_format": {"type": "json_object"}}, "output_config.format"),
        ({"thread": {"type": "continue", "previous_message_id": "a"}}, "thread"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(server, fields, named):
    reply = server.http.post("/v1/messages", json=SMALL | fields)
    assert refusal(reply) == (400, "invalid_request_error")
    assert named in reply.json()["error"]["message"]


@pytest.mark.parametrize(("letters", "is_exact"), [(1030, True), (3000, True), (99_000, False)])
def test_an_overflow_has_the_words_that_claude_code_knows(client, letters, is_exact):
    asked = {"model": "tiny"} | user({"type": "text", "text": "z" * letters})
    counted = client.messages.count_tokens(**asked).input_tokens
    with pytest.raises(anthropic.BadRequestError) as failure:
        client.messages.create(**asked, max_tokens=32_000, stream=True)
    words = failure.value.body["error"]["message"]
    found = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", words)
    tokens, limit = map(int, found.groups())
    assert limit < tokens <= counted > letters
    assert (tokens == counted) == is_exact


def test_max_tokens_is_a_ceiling_and_0_only_fills_the_cache(client):
    asked = {"model": "tiny", "extra_body": {"ignore_eos": True}}
    asked |= user({"type": "text", "text": "y" * 990})
    assert client.messages.create(**asked, max_tokens=0).content == []
    reply = client.messages.create(**asked, max_tokens=2000)
    used = reply.usage
    assert used.input_tokens + used.cache_read_input_tokens + used.output_tokens == 1024
    assert (reply.stop_reason, used.cache_read_input_tokens > 990) == ("max_tokens", True)


def test_a_miss_names_a_message_by_its_index_in_the_request(server):
    for word in "dog", "cow":
        words = f"{'one bird and ' * 6}{word}{' and two fish' * 9}"
        turns = [{"role": role, "content": words} for role in ("user", "assistant")]
        body = SMALL | {"system": "where it missed", "messages": [*turns, QUESTION]}
        cache = server.http.post("/v1/messages", json=body).json()["cache"]
    assert (cache["reason"], cache["message"]) == ("diverged", 0)


def test_explain_tells_a_message_from_a_chat(server):
    def explained(body, **headers):
        reply = server.http.post("/v1/cache/explain", json=body, headers=headers)
        return reply.json()["prompt_tokens"]

    def counted(body):
        return server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    def as_chat(body):
        return server.http.post("/tokenize", json=body).json()["count"]

    for body in SMALL | {"system": "a"}, SMALL | {"tools": [TOOL]}:
        assert explained(body) == counted(body) > counted(SMALL)
    either = {"messages": [QUESTION, {"role": "assistant", "content": "a"}]}
    assert explained(either, **{"anthropic-version": "2023-06-01"}) == counted(either)
    assert explained(either) == as_chat(either) != counted(either)
    chat = either | {"tool_choice": "auto", "system": "a"}
    assert explained(chat, **{"anthropic-version": "2023-06-01"}) == as_chat(chat)
    assert explained(either, **{"x-api-key": KEY}) == as_chat(either)
