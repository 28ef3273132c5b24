"""The drill's requests, and the verdict on each reply."""

import asyncio
import json
import random
from typing import Any, TypeAlias

import httpx

# Each choice's text, token ids and finish reasons, by its index.
Answer: TypeAlias = dict[int, tuple[str, list[int], list[str]]]

ROUTE = "/v1/chat/completions"
_WORDS = "time", "year", "way", "day", "thing", "world", "life", "hand", "part", "place"
_SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0, "frequency_penalty": 0.8, "repetition_penalty": 1.2},
    {"temperature": 1, "top_p": 0.9, "n": 2},
    {"temperature": 1, "stop": [" the", "q"], "min_tokens": 4},
]
_BAD = [
    b'{"messages": [',
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": "a"}], "temperature": -1}',
    b'{"messages": [{"role": "user", "content": "a"}], "max_tokens": 100000000}',
    b'{"messages": [{"role": "user", "content": "a"}], "logit_bias": {"99999999": 1}}',
    b"[" * 10_000,
]


def good_bodies(count: int, tenants: int = 4) -> list[dict[str, Any]]:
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


async def ask(client: httpx.AsyncClient, body: dict[str, Any], stream: bool) -> Answer:
    reply = (await client.post(ROUTE, json=body | {"stream": stream})).raise_for_status()
    *events, last = reply.text.removesuffix("\n\n").split("\n\n")
    if stream and last != "data: [DONE]":
        raise httpx.ReadError(f"the stream ended with {last}")
    answer: Answer = {}
    for chunk in (
        [json.loads(e.removeprefix("data: ")) for e in events] if stream else [reply.json()]
    ):
        for part in chunk["choices"]:
            text, tokens, endings = answer.get(part["index"], ("", [], []))
            text += part["delta" if stream else "message"].get("content") or ""
            endings += [part["finish_reason"]] if part["finish_reason"] else []
            answer[part["index"]] = text, tokens + part["token_ids"], endings
    return answer


async def check(
    client: httpx.AsyncClient, body: dict[str, Any], expected: Answer, stream: bool
) -> str:
    try:
        return "whole" if await ask(client, body, stream) == expected else "WRONG"
    except httpx.HTTPStatusError as error:
        if error.response.status_code == 429 and "retry-after" in error.response.headers:
            return "429"
        return f"LOST ({error.response.status_code})"
    except httpx.HTTPError as error:
        return f"LOST ({type(error).__name__})"


async def send_any(
    client: httpx.AsyncClient, body: dict[str, Any], expected: Answer, chance: random.Random
) -> str:
    """Send the request, or abandon it, or send a bad one. Faults are named in capitals."""
    roll = chance.random()
    if roll < 0.8:
        return await check(client, body, expected, stream=roll < 0.5)
    try:
        if roll < 0.9:
            reply = await client.post(ROUTE, content=chance.choice(_BAD))
            return "bad input refused" if reply.status_code == 400 else "BAD INPUT NOT REFUSED"
        async with asyncio.timeout(chance.uniform(0, 0.5)):
            await client.post(ROUTE, json=body | {"max_tokens": 400, "stream": roll < 0.96})
    except TimeoutError:
        pass
    except httpx.HTTPError as error:
        return f"LOST ({type(error).__name__})"
    return "abandoned"
