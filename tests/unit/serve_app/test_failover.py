"""A standalone server under load, whose worker dies, hangs, or cannot start again."""

import json

import openai
import pytest

from tests.support.children import ROOT
from tests.support.serving.servers import eventually, is_alive, standalone, worker_of
from tests.support.serving.traffic import CASES, NAN_TOKEN, ask, model_with_nan_token, traffic


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return model_with_nan_token(tiny_model, tmp_path_factory.mktemp("failover"))


@pytest.fixture(scope="module")
def server(model):
    flags = "--served-model-name=tiny", "--device=cpu", "--cpu-threads=1", "--step-timeout-s=3"
    path = f"{ROOT}:{ROOT / 'tests/support/sabotage'}"
    with standalone(model, *flags, "--kv-cache-tokens=32768", PYTHONPATH=path) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return [ask(server.client, case) for case in CASES]


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_every_answer_survives_a_worker_that(server, expected, fault):
    before = server.metric("resumed_streams_total")
    with traffic(server.client, expected):
        (replica,) = eventually(lambda: [r for r in server.replicas() if r["running"] >= 4])
        worker = worker_of(replica)
        worker.suspend()  # so that answers are surely under way there
        eventually(lambda: server.replicas()[0]["running"])
        if fault == "dies":
            worker.kill()
        eventually(lambda: not is_alive(worker))
        assert server.http.get("/health").status_code == 200
    assert server.metric("resumed_streams_total") > before
    assert server.replicas()[0]["id"] != replica["id"]
    server.wait_until_idle()


def test_logits_that_are_not_finite_fail_only_their_request(server, expected):
    replicas = {replica["id"] for replica in server.replicas()}
    with traffic(server.client, expected):
        for length in range(1, 60, 3):
            with pytest.raises(openai.InternalServerError, match="not finite"):
                ask(server.client, {"prompt": [NAN_TOKEN] * length, "stream": False})
    assert {replica["id"] for replica in server.replicas()} == replicas


def test_logits_that_are_not_finite_are_not_blamed_on_a_schema(server):
    body = {"prompt": [NAN_TOKEN], "response_format": {"type": "json_object"}}
    reply = server.http.post("/v1/completions", json=body)
    assert (reply.status_code, "not finite" in reply.json()["error"]["message"]) == (500, True)


def test_every_api_enforces_a_schema_wherever_it_is_given(server):
    schema, chat = {"const": 7}, [{"role": "user", "content": "a"}]
    for given in (
        {"response_format": {"type": "json_object", "schema": schema}},
        {"guided_json": schema},
    ):
        reply = server.http.post("/v1/completions", json={"prompt": [5]} | given).json()
        assert reply["choices"][0]["text"] == "7"
        reply = server.http.post("/v1/chat/completions", json={"messages": chat} | given).json()
        assert reply["choices"][0]["message"]["content"] == "7"
    for kind, name in ("json_object", "schema"), ("json_schema", "json_schema"):
        text = {"format": {"type": kind, name: schema}}
        assert server.client.responses.create(model="tiny", input="a", text=text).output_text == "7"


def test_a_stream_that_fails_ends_with_an_error_event(server):
    body = {"prompt": [5], "logit_bias": {NAN_TOKEN: 100}, "return_token_ids": True, "stream": True}
    events = server.http.post("/v1/completions", json=body).text.strip().split("\n\n")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert [token for c in chunks for token in c["choices"][0]["token_ids"]] == [NAN_TOKEN]
    assert "not finite" in last["error"]["message"]


def test_a_request_that_only_the_engine_can_refuse_gets_a_400(server):
    reply = server.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 40_000})
    assert (reply.status_code, "kv_cache_tokens" in reply.text) == (400, True)


@pytest.mark.slow
def test_a_request_that_crashes_workers_fails_alone(server, expected):
    with traffic(server.client, expected), pytest.raises(openai.InternalServerError) as failure:
        ask(server.client, {"prompt": [5], "seed": 666, "stream": False})
    assert failure.value.code == "crashes_replicas"


@pytest.mark.slow
def test_while_it_cannot_restart_requests_get_a_503_and_then_it_recovers(server, model, expected):
    hidden = (model / "model.safetensors").rename(model / "hidden")
    try:
        worker_of(eventually(server.replicas, 60)[0]).kill()
        with pytest.raises(openai.InternalServerError) as failure:
            ask(server.client, CASES[1])
    finally:
        hidden.rename(model / "model.safetensors")
    assert (failure.value.status_code, failure.value.code) == (503, "replicas_failed")
    assert "could not start: model.safetensors" in server.log.read_text()
    server.wait_for_replicas(1)
    assert ask(server.client, CASES[1]) == expected[1]


def test_a_session_is_live_only_while_an_agent_waits_for_its_tool(server):
    tools = [{"type": "function", "function": {"name": "ls"}}]
    messages = [{"role": "user", "content": "list the files, please " * 20}]

    def turn(**options):
        body = {"model": "tiny", "messages": messages, "tools": tools} | options
        return server.client.chat.completions.create(**body).choices[0].message

    def live():
        return server.replicas()[0]["sessions"]["live"]

    for expected_live in 0, 1:  # the first call may be a one-shot extraction
        (call,) = (reply := turn(tool_choice=tools[0], max_tokens=200)).tool_calls
        messages += reply, {"role": "tool", "tool_call_id": call.id, "content": "a.py"}
        server.wait_until_idle()
        eventually(lambda n=expected_live: live() == n)
    assert server.metric("session_blocks") > 0
    turn(max_tokens=1)
    eventually(lambda: live() == 0, 10)
