"""Reuse of prompts, through the official client."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import prompt_of
from tests.support.serving.servers import eventually

B = 16
WORDS = [
    "order",
    "refund",
    "policy",
    "ticket",
    "account",
    "billing",
    "help",
    "team",
    "plan",
    "user",
]


def conversation(tenant, question, words=80):
    system = " ".join(random.Random(tenant).choices(WORDS, k=words))
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("length", [2 * B - 1, 2 * B, 2 * B + 1])
def test_a_prompt_at_a_block_boundary_twice(complete, length):
    first, second = (complete(prompt=prompt_of(length, length), max_tokens=6) for _ in range(2))
    assert first.choices[0].text == second.choices[0].text
    assert cached(first) == 0
    assert cached(second) < second.usage.prompt_tokens == length


@pytest.mark.parametrize("stream", [False, True])
def test_a_system_message_is_reused_the_second_time(chat, stream):
    def ask():
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = chat(messages=conversation(f"twice {stream}", "Hi"), max_tokens=2, **options)
        return cached(list(reply)[-1] if stream else reply)

    assert ask() == 0
    assert ask() >= 80


def test_salts_keep_caches_apart(complete):
    replies = [
        complete(prompt=prompt_of(100, 7), max_tokens=1, extra_body={"cache_salt": salt})
        for salt in "abab"
    ]
    assert list(map(cached, replies)) == [0, 0, 96, 96]


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_24_requests_at_once_are_all_counted(server, chat, complete, endpoint):
    def start(n):
        options = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
        if endpoint == "chat":
            return chat(messages=conversation("crowd", str(n)), **options)
        return complete(prompt=[*prompt_of(96, 8), 5 + n], **options)

    server.wait_until_idle()
    with ThreadPoolExecutor(24) as pool:
        streams = list(pool.map(start, range(24)))
    eventually(lambda: sum(r["running"] + r["waiting"] for r in server.replicas()) == 24)
    for stream in streams:
        stream.close()
    server.wait_until_idle()
