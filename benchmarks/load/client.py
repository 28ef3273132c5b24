"""Sends a workload, and times every chunk."""

import asyncio
import json
import os
import time
from dataclasses import dataclass, field
from typing import Any

import httpx

from benchmarks.load.workloads import Chat, Workload

_TIMEOUT_S = 600


@dataclass
class Reply:
    sent_at: float
    chunk_times: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None


async def drive(url: str, workload: Workload, model: str | None) -> tuple[list[Reply], float]:
    """Return the replies, and the seconds that they took."""
    key = os.environ.get("OPENAI_API_KEY")
    async with httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers={"authorization": f"Bearer {key}"} if key else {},
        # No connection is used twice, since a server may close an idle one just as it is reused.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=_TIMEOUT_S,
        trust_env=False,
    ) as client:
        model = model or (await client.get("/v1/models")).raise_for_status().json()["data"][0]["id"]
        body = {
            "model": model,
            "temperature": workload.temperature,
            "seed": 1,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        seats = asyncio.Semaphore(workload.concurrency or len(workload.chats))

        async def in_turn(chat: Chat) -> list[Reply]:
            await asyncio.sleep(0 if workload.concurrency else chat.at)
            async with seats:
                return await _converse(client, body, chat)

        await asyncio.gather(*map(in_turn, workload.primers))
        began = time.monotonic()
        replies = await asyncio.gather(*map(in_turn, workload.chats))
        return [reply for own in replies for reply in own], time.monotonic() - began


async def _converse(client: httpx.AsyncClient, body: dict[str, Any], chat: Chat) -> list[Reply]:
    messages = [{"role": "system", "content": chat.system}] if chat.system else []
    replies = []
    for turn in chat.turns:
        messages.append({"role": "user", "content": turn.text})
        reply = Reply(time.monotonic())
        try:
            await _read(client, body | {"messages": messages, "max_tokens": turn.max_tokens}, reply)
        except (httpx.HTTPError, ValueError) as error:
            reply.failure = type(error).__name__
        replies.append(reply)
        messages.append({"role": "assistant", "content": reply.text})
    return replies


async def _read(client: httpx.AsyncClient, body: dict[str, Any], reply: Reply) -> None:
    async with client.stream("POST", "/v1/chat/completions", json=body) as response:
        reply.failure = "cut short" if response.is_success else f"HTTP {response.status_code}"
        if not response.is_success:
            return
        async for line in response.aiter_lines():
            if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                continue
            chunk = json.loads(data)
            reply.usage = chunk.get("usage") or reply.usage
            for choice in chunk.get("choices") or ():
                content = choice["delta"].get("content")
                # A chunk that only names the role is no token. A later one may have no text.
                if content or reply.chunk_times or choice.get("finish_reason"):
                    reply.chunk_times.append(time.monotonic())
                reply.text += content or ""
                if choice.get("finish_reason"):
                    reply.failure = None
