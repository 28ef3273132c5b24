"""Tenants on a real server, through the vendors' clients."""

import hashlib
import re
import subprocess

import anthropic
import openai
import pytest

from tests.support.serving.servers import WARMROUTE, eventually
from tests.unit.serve_app.tenants.conftest import SCRAPER, TENANTS, WARM, client_of, entries

FLEET_ROUTES = "/metrics", "/fleet", "/dashboard/data"


def chat(text, system="Be brief."):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": text}]}


def ask(server, name, body, **options):
    create = client_of(server, name).chat.completions.create
    return create(model="tiny", **{"max_tokens": 2} | body | options)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def as_key(key):
    return {"authorization": f"Bearer {key}"}


def explain(server, name, body):
    return server.http.post("/v1/cache/explain", json=body, headers=as_key(f"sk-{name}")).json()


def wait_until_reported(server, name, body, beyond=0):
    """In a fleet, other gateways learn a little later what a replica has cached."""
    eventually(
        lambda: all(explain(server, name, body)["cached_tokens"] > beyond for _ in range(12))
    )


def test_a_tenant_learns_nothing_of_anothers_prompts_unless_they_share_a_group(server):
    body = chat("Has anybody asked about the merger with the other company yet?")
    edited = chat(body["messages"][1]["content"], system="Be very brief.")
    for first, second, shares in ("ann", "bob", False), ("web", "app", True):
        assert cached(ask(server, first, body)) == 0
        wait_until_reported(server, first, body)
        assert cached(ask(server, first, body)) > 0
        explained = explain(server, second, body), explain(server, second, edited)
        assert (explained[0]["cached_tokens"] > 0) is shares
        reasons = [answer["cache"]["reason"] for answer in explained]
        assert reasons == (["hit", "diverged"] if shares else ["new", "new"])
        assert (cached(ask(server, second, body)) > 0) is shares
    assert cached(ask(server, "operator", body)) == 0


def test_a_warm_prompt_serves_every_tenant_and_hides_what_follows_it(server):
    body = chat("Where are the fossils, and why are some of them black? " * 4, system=WARM)
    warm = cached(first := ask(server, "ann", body))
    wait_until_reported(server, "ann", body, beyond=warm)
    replies = [first, *(ask(server, name, body) for name in ("bob", "operator", "ann"))]
    assert [*map(cached, replies[:3])] == [warm] * 3
    assert 0 < warm < cached(replies[3])
    assert replies[0].model_extra["cache"] == replies[1].model_extra["cache"]


def test_each_key_opens_only_its_own_routes(server):
    def statuses(key):
        generated = server.http.post("/v1/completions", json={"prompt": "a"}, headers=as_key(key))
        read = [
            server.http.get(path, headers=as_key(key)) for path in ("/v1/models", *FLEET_ROUTES)
        ]
        return [reply.status_code for reply in (generated, *read)]

    assert statuses("sk-operator") == [200, 200, 200, 200, 200]
    assert statuses("sk-ann") == [200, 200, 403, 403, 403]
    assert statuses(SCRAPER) == [403, 403, 200, 403, 403]
    assert statuses("sk-nobody") == [401] * 5
    assert statuses(hashlib.sha256(b"sk-ann").hexdigest()) == [401] * 5
    for path in "//fleet", "/fleet/", "/%66leet":
        assert server.http.get(server.url + path, headers=as_key("sk-ann")).status_code == 403
    client = anthropic.Anthropic(base_url=server.url, api_key=SCRAPER, max_retries=0)
    with pytest.raises(anthropic.PermissionDeniedError, match="permission_error"):
        client.messages.create(model="tiny", max_tokens=1, messages=chat("a")["messages"][1:])


def test_a_model_that_a_tenant_may_not_use_does_not_exist(server):
    assert client_of(server, "barred").models.list().data == []
    with pytest.raises(openai.NotFoundError, match="This key has no model"):
        ask(server, "barred", chat("a"))
    for path in "/v1/completions", "/tokenize", "/v1/cache/explain":
        reply = server.http.post(path, json={"prompt": "a"}, headers=as_key("sk-barred"))
        assert reply.status_code == 404


def test_a_tenant_past_its_tokens_gets_a_429_that_says_when_to_return(server):
    create = client_of(server, "metered").completions.with_raw_response.create
    reply = create(model="tiny", prompt=[5] * 100, max_tokens=80, extra_body={"ignore_eos": True})
    assert reply.headers["x-ratelimit-remaining-tokens"] == "20"
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute") as refusal:
        create(model="tiny", prompt="a")
    headers = refusal.value.response.headers
    assert 10 < int(headers["retry-after"]) <= 31
    assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-remaining-tokens"]) == (
        "120",
        "0",
    )
    assert re.fullmatch(r"1m\d+s", headers["x-ratelimit-reset-tokens"])
    eventually(lambda: server.metric("tenant_requests_total", tenant="metered", status="429") == 1)


def test_max_concurrent_refuses_a_second_request_and_never_the_next(server):
    for _ in range(10):
        ask(server, "single", chat("a"))
    endless = {"stream": True, "max_tokens": 900, "n": 4, "extra_body": {"ignore_eos": True}}
    with ask(server, "single", chat("a"), **endless):
        with pytest.raises(openai.RateLimitError, match="max_concurrent"):
            ask(server, "single", chat("b"))
        ask(server, "ann", chat("b"))
    body, key = chat("c") | {"max_tokens": 1}, as_key("sk-single")
    eventually(lambda: server.http.post("/v1/chat/completions", json=body, headers=key).is_success)


def test_an_edit_is_in_force_with_no_cache_lost_and_a_broken_one_is_not(server):
    body, path = chat("What is kept over an edit of the file of tenants?"), server.tenants_file
    ask(server, "ann", body)
    made = subprocess.run([WARMROUTE, "keys", "new", "007"], capture_output=True, text=True)
    (key,) = re.findall(r"sk-\S+", made.stderr)
    assert key not in made.stdout

    def opens(key):  # at every gateway
        return {server.http.get("/v1/models", headers=as_key(key)).is_success for _ in range(12)}

    path.write_text(entries({n: t for n, t in TENANTS.items() if n != "bob"}).strip() + made.stdout)
    eventually(lambda: (opens(key), opens("sk-bob")) == ({True}, {False}))
    path.write_text("- name: ann\n  key_sha256: sk-ann\n")
    eventually(lambda: server.metric("tenants_file_refused"))
    eventually(lambda: re.search("event=refused.*entry 1: key_sha256", server.log.read_text()))
    assert opens(key) == {True}
    assert cached(ask(server, "ann", body)) > 0
    path.write_text(entries())
    eventually(lambda: (opens(key), opens("sk-bob")) == ({False}, {True}))
    assert "sk-ann" not in server.all_logs()


def test_usage_is_in_the_metrics_the_log_and_the_live_pages_data(server):
    def counted():
        kinds = "prompt", "cached", "generated"
        return [server.metric(f"tenant_{kind}_tokens_total", tenant="app") for kind in kinds]

    before, body = counted(), chat("How much of all this has been counted for us so far?")
    usages = [ask(server, "app", body, extra_headers={"x-request-id": "usage"}) for _ in range(2)]
    used = [(r.usage.prompt_tokens, cached(r), r.usage.completion_tokens) for r in usages]
    expected = [*map(sum, zip(before, *used, strict=True))]
    eventually(lambda: counted() == expected)
    rows = server.http.get("/dashboard/data").json()["tenants"]
    (row,) = (row for row in rows if row["name"] == "app")
    assert [row["prompt_tokens"], row["cached_tokens"], row["generated_tokens"]] == expected
    line = f"id=usage .* cached_tokens={used[1][1]} .* tenant=app"
    eventually(lambda: re.search(line, server.log.read_text()))


def test_a_trace_follows_traceparent_and_has_three_phases_and_no_text(server):
    trace, parent, unsampled = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7", "1" * 32
    ask(server, "ann", chat("a"), extra_headers={"traceparent": f"00-{unsampled}-{parent}-00"})
    headers = {"traceparent": f"00-{trace}-{parent}-01", "tracestate": "a=walrus"}
    reply = ask(server, "ann", chat("walrus"), extra_headers=headers | {"x-request-id": "walrus"})

    def spans():
        found = [span for span in server.spans if span.trace_id.hex() == trace]
        return len(found) == 4 and found

    *phases, root = eventually(spans)
    assert (root.name, root.parent_span_id.hex()) == ("POST /v1/chat/completions", parent)
    assert [phase.name for phase in phases] == ["queue", "prefill", "decode"]
    assert {phase.parent_span_id for phase in phases} == {root.span_id}
    times = [t for span in phases for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    assert times == sorted(times)
    values = {pair.key: pair.value for pair in root.attributes}
    assert values["gen_ai.usage.input_tokens"].int_value == reply.usage.prompt_tokens
    assert values["warmroute.tenant"].string_value == "ann"
    assert not any(b"walrus" in span.SerializeToString() for span in server.spans)
    assert unsampled not in {span.trace_id.hex() for span in server.spans}
    eventually(lambda: f"trace={trace}" in server.log.read_text())


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses", "messages"])
def test_priority_must_be_a_whole_number_in_every_api(server, path):
    body = {"prompt": "a"} if path == "completions" else {"messages": chat("a")["messages"][1:]}
    body = (
        {"input": "a", "max_output_tokens": 1} if path == "responses" else body | {"max_tokens": 1}
    )
    assert server.http.post(f"/v1/{path}", json=body | {"priority": -3}).status_code == 200
    refusal = server.http.post(f"/v1/{path}", json=body | {"priority": "high"})
    assert (refusal.status_code, "priority" in refusal.text) == (400, True)
