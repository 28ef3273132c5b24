"""Why a request missed the cache. The tiny model has about a token for each character."""

import json
import string
import time
from random import Random

import pytest

from tests.support.engines import prompt_of

CHAT, COMPLETE, EXPLAIN = "/v1/chat/completions", "/v1/completions", "/v1/cache/explain"


def words(seed, characters):
    return "".join(Random(seed).choices(string.ascii_lowercase + "    ", k=characters - 1)) + "."


def chat(*texts, **more):
    roles = "system", "user", "assistant", "user"
    return {
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)],
        **more,
    }


def cache(server, body):
    path = CHAT if "messages" in body else COMPLETE
    return server.http.post(path, json={"max_tokens": 1} | body).raise_for_status().json()["cache"]


def test_new_then_hit_for_another_question_and_the_next_turn(server):
    system, before = words(1, 300), server.metric("cache_reasons_total", reason="hit")
    assert cache(server, chat(system, words(2, 200))) == {"reason": "new"}
    assert cache(server, chat(system, words(2, 200))) == {"reason": "hit"}
    assert cache(server, chat(system, words(3, 200))) == {"reason": "hit"}
    assert cache(server, chat(system, words(3, 200), "yes", words(4, 200))) == {"reason": "hit"}
    assert cache(server, chat(words(5, 300), words(2, 200))) == {"reason": "new"}
    assert server.metric("cache_reasons_total", reason="hit") == before + 3


@pytest.mark.parametrize("at", [0, 20, 200, 350])
def test_a_timestamp_in_a_system_prompt_is_located_to_within_a_block(server, at):
    text = words(10 + at, 500)
    for stamp in "10:15:00", "23:59:59":
        body = chat(text[:at] + stamp + text[at:], "hello")
        found = cache(server, body)
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    assert (found["reason"], found["message"]) == ("diverged", 0)
    assert at - 20 <= found["offset"] <= at < found["end"] <= at + 20
    assert found["block"] == tokens.index(4 + ord("2")) // 16


def test_an_edited_turn_a_changed_tool_and_a_raw_prompt_are_located(server):
    turns = [words(20, 100), " <|turn|> " + words(21, 100), words(22, 200), words(23, 100)]
    cache(server, chat(*turns))
    found = cache(server, chat(*turns[:2], turns[2][:90] + "9" + turns[2][90:], turns[3]))
    assert (found["message"], 70 <= found["offset"] <= 94) == (2, True)

    for stamp in "12":
        tool = {"type": "function", "function": {"name": "f", "description": words(24, 60) + stamp}}
        in_tools = cache(server, chat(words(25, 60), "hello", tools=[tool]))
    for stamp in "12":
        raw = cache(server, {"prompt": words(26, 200) + stamp + words(27, 200)})
    assert (in_tools["reason"], in_tools["message"]) == ("diverged", None)
    assert (raw["reason"], raw["message"], 180 <= raw["offset"] <= 200) == ("diverged", None, True)


def test_a_timestamp_just_before_a_long_known_message_is_no_hit(server):
    for stamp in "10:15", "23:59":
        found = cache(server, chat(words(28, 150) + stamp, words(29, 600)))
    assert (found["reason"], found["message"]) == ("diverged", 0)


def test_an_edit_is_not_blamed_on_a_known_message_that_ends_in_its_block(server):
    for length in range(40, 56, 2):
        system, message = words(100 + length, length), words(200 + length, 100)
        cache(server, chat(system, message))
        found = cache(server, chat(system, "7" + message))
        assert (found["reason"], found["message"] != 0) == ("diverged", True)


def test_evicted(server):
    body = {"prompt": prompt_of(600, 30)}
    assert cache(server, body) == {"reason": "new"}
    for seed in 3100, 3101:
        cache(server, {"prompt": prompt_of(1000, seed)})
    assert server.http.post(EXPLAIN, json=body).json()["cache"] == {"reason": "evicted"}
    assert cache(server, body) == {"reason": "evicted"}


def test_a_prompt_that_is_scored_cannot_be_reused(server):
    cache(server, body := {"prompt": prompt_of(100, 40)})
    assert cache(server, body | {"echo": True, "logprobs": 0}) == {"reason": "disabled"}
    assert cache(server, {"prompt": [body["prompt"], prompt_of(100, 41)]}) == {
        "reason": "new",
        "prompt": 1,
    }


@pytest.mark.parametrize("usage", [False, True])
def test_only_a_streams_last_chunk_has_the_reason(server, usage):
    body = chat(
        words(50, 100), "a", n=2, max_tokens=9, stream=True, stream_options={"include_usage": usage}
    )
    events = server.http.post(CHAT, json=body).text.strip().split("\n\n")[:-1]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert ["cache" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_explain_foretells_a_request_and_leaves_no_trace(server):
    body, steps = chat(words(60, 700), "hello"), server.metric("generated_tokens_total")
    for _ in range(2):
        cold = server.http.post(EXPLAIN, json=body).json()
        assert (cold["cached_tokens"] < 32, cold["cache"], cold["decision"]) == (
            True,
            {"reason": "new"},
            "new",
        )
    assert server.metric("generated_tokens_total") == steps
    assert cache(server, body) == {"reason": "new"}

    changed = chat(words(60, 700)[:650] + words(61, 200), "hello", max_tokens=1)
    foretold, reply = (server.http.post(path, json=changed) for path in (EXPLAIN, CHAT))
    foretold, usage = foretold.json(), reply.json()["usage"]
    assert foretold["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 512
    assert foretold["prompt_tokens"] == usage["prompt_tokens"]
    assert foretold["cache"] == reply.json()["cache"]
    assert (foretold["tier"], foretold["decision"]) == ("device", "prefix")
    assert foretold["replica"] == reply.headers["x-warmroute-replica"]
    as_response = {"instructions": words(60, 700), "input": "hello"}
    assert server.http.post(EXPLAIN, json=as_response).json()["cache"] == {"reason": "hit"}


def test_nothing_shows_across_a_salt(server):
    text = words(70, 400)
    cache(server, chat(text, "hello", cache_salt="theirs"))
    time.sleep(0.6)  # for the replica to report it

    def explained(system, salt):
        answer = server.http.post(EXPLAIN, json=chat(system, "hello", cache_salt=salt)).json()
        return (
            answer["cached_tokens"],
            answer["cache"],
            answer["decision"],
            answer["replicas"][0]["tier"],
        )

    for probe in text, "1" + text, text[:200] + "1" + text[200:]:
        assert explained(probe, "theirs")[1]["reason"] != "new"
        assert explained(probe, "mine") == (0, {"reason": "new"}, "new", None)
        assert explained(probe, None)[1:3] == ({"reason": "new"}, "new")
