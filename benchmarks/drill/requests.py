"""The drill's requests, and the outcome of each. An outcome in capitals fails the drill."""

import asyncio
import json
import random
from typing import Any, TypeAlias

import httpx

# Each choice's text, token ids and finish reasons, by its index.
Choices: TypeAlias = dict[int, tuple[str, list[int], list[str]]]

ROUTE = "/v1/chat/completions"
_WORDS = "time", "year", "way", "day", "thing", "world", "life", "hand", "part", "place"
_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0, "frequency_penalty": 0.8, "repetition_penalty": 1.2},
    {"temperature": 1, "top_p": 0.9, "n": 2},
    {"temperature": 1, "stop": [" the", "q"], "min_tokens": 4},
]
_INVALID_BODIES = [
    b'{"messages": [',
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": "a"}], "temperature": -1}',
    b'{"messages": [{"role": "user", "content": "a"}], "max_tokens": -1}',
    b'{"messages": [{"role": "user", "content": "a"}], "logit_bias": {"99999999": 1}}',
    b"[" * 10_000,
]


def valid_bodies(count: int, tenants: int = 4) -> list[dict[str, Any]]:
    """Seeded requests with mixed sampling, so that each has exactly one right output."""

    def words(seed: str, length: int) -> str:
        return " ".join(random.Random(seed).choices(_WORDS, k=length))

    return [
        {
            "messages": [
                {"role": "system", "content": words(f"tenant {number % tenants}", 80)},
                {"role": "user", "content": words(f"question {number}", 8)},
            ],
            "max_tokens": 8 + number % 17,
            "seed": number,
            "ignore_eos": True,
            "return_token_ids": True,
            **_SAMPLING[number // tenants % len(_SAMPLING)],
        }
        for number in range(count)
    ]


async def complete(client: httpx.AsyncClient, body: dict[str, Any], stream: bool) -> Choices:
    """Send a chat completion and return its choices, joining the chunks of a stream."""
    reply = (await client.post(ROUTE, json=body | {"stream": stream})).raise_for_status()
    *events, last = reply.text.removesuffix("\n\n").split("\n\n")
    if stream and last != "data: [DONE]":
        raise httpx.ReadError(f"the stream ended with {last}")
    choices: Choices = {}
    chunks = [json.loads(e.removeprefix("data: ")) for e in events] if stream else [reply.json()]
    for chunk in chunks:
        for choice in chunk["choices"]:
            text, tokens, finish_reasons = choices.get(choice["index"], ("", [], []))
            text += choice["delta" if stream else "message"].get("content") or ""
            finish_reasons += [choice["finish_reason"]] if choice["finish_reason"] else []
            choices[choice["index"]] = text, tokens + choice["token_ids"], finish_reasons
    return choices


async def send_and_compare(
    client: httpx.AsyncClient, body: dict[str, Any], expected: Choices, stream: bool
) -> str:
    """Send a request, and return its outcome. A 429 with Retry-After is not a failure."""
    try:
        return "whole" if await complete(client, body, stream) == expected else "WRONG"
    except httpx.HTTPStatusError as error:
        if error.response.status_code == 429 and "retry-after" in error.response.headers:
            return "429"
        return f"LOST ({error.response.status_code})"
    except httpx.HTTPError as error:
        return f"LOST ({type(error).__name__})"


async def send_random(
    client: httpx.AsyncClient, body: dict[str, Any], expected: Choices, rng: random.Random
) -> str:
    """Send the request (80%), an invalid one (10%), or one that is abandoned (10%)."""
    roll = rng.random()
    if roll < 0.8:
        return await send_and_compare(client, body, expected, stream=roll < 0.5)
    try:
        if roll < 0.9:
            reply = await client.post(ROUTE, content=rng.choice(_INVALID_BODIES))
            return "bad input refused" if reply.status_code == 400 else "BAD INPUT NOT REFUSED"
        async with asyncio.timeout(rng.uniform(0, 0.5)):
            await client.post(ROUTE, json=body | {"max_tokens": 400, "stream": roll < 0.96})
    except TimeoutError:
        pass
    except httpx.HTTPError as error:
        return f"LOST ({type(error).__name__})"
    return "abandoned"
