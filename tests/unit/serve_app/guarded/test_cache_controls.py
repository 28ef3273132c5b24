"""OpenAI's cache controls, on a cache of 2,048 tokens."""

from tests.support.engines import prompt_of
from tests.unit.serve_app.guarded.test_misses import CHAT, COMPLETE, chat, words


def cached(server, text, **fields):
    reply = server.http.post(CHAT, json=chat(text, "hello", max_tokens=1, **fields))
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def flood(server, seeds, **fields):
    body = {"prompt": [prompt_of(1000, seed) for seed in seeds], "max_tokens": 1} | fields
    server.http.post(COMPLETE, json=body).raise_for_status()


def test_a_retained_chat_outlasts_a_flood_but_blocks_nothing(server):
    kept, other = words(7001, 200), words(7002, 200)
    cached(server, kept, prompt_cache_retention="24h", prompt_cache_key="one")
    cached(server, other, prompt_cache_retention=["odd"], prompt_cache_options=7)
    for seed in range(7000, 7008):
        flood(server, [seed])
    assert cached(server, other) < 32
    assert cached(server, kept, prompt_cache_key="another") > 190
    # These run together, and take every block. That also leaves no marks for other tests.
    flood(server, [7010, 7011], max_tokens=24, ignore_eos=True)
    assert cached(server, kept) < 32
