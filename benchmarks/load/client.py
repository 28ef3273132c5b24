"""The load generator: sends a workload as streamed chat completions, and times every chunk."""

import asyncio
import json
import os
import time
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import httpx

from benchmarks.load.workloads import AgentSession, AgentTurn, Chat, Workload

_TIMEOUT_S = 600

_Messages: TypeAlias = list[dict[str, str]]


@dataclass
class Reply:
    """One streamed response, and when each of its chunks arrived."""

    sent_at: float
    chunk_times: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None
    session_s: float = 0.0  # in the first reply of an agent's session, how long that lasted


async def drive(url: str, workload: Workload, model: str | None) -> tuple[list[Reply], float]:
    """Send the workload. Return the replies and the elapsed seconds, without the warm-up."""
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
        chats: list[Chat | AgentSession] = [*workload.chats, *workload.sessions]
        semaphore = asyncio.Semaphore(workload.concurrency or len(chats))

        async def run_chat(chat: Chat | AgentSession) -> list[Reply]:
            await asyncio.sleep(0 if workload.concurrency else chat.at)
            async with semaphore:
                if isinstance(chat, AgentSession):
                    return await _replay_session(client, body, chat)
                return await _send_turns(client, body, chat)

        await asyncio.gather(*map(run_chat, workload.warmup))
        began = time.monotonic()
        replies = await asyncio.gather(*map(run_chat, chats))
        return [
            reply for chat_replies in replies for reply in chat_replies
        ], time.monotonic() - began


async def _send_turns(client: httpx.AsyncClient, body: dict[str, Any], chat: Chat) -> list[Reply]:
    messages = [{"role": "system", "content": chat.system}] if chat.system else []
    replies = []
    for turn in chat.turns:
        messages.append({"role": "user", "content": turn.text})
        reply = await _send(client, body | {"messages": messages, "max_tokens": turn.max_tokens})
        replies.append(reply)
        messages.append({"role": "assistant", "content": reply.text})
    return replies


async def _replay_session(
    client: httpx.AsyncClient, body: dict[str, Any], session: AgentSession
) -> list[Reply]:
    """Each turn waits only for the one that it follows, so subagents run beside their parent."""
    began = time.monotonic()
    tasks: list[asyncio.Task[tuple[_Messages, Reply]]] = []

    async def send_turn(turn: AgentTurn) -> tuple[_Messages, Reply]:
        if turn.after is not None:
            await tasks[turn.after]
        await asyncio.sleep(turn.think_s)
        messages = [{"role": "system", "content": turn.system}] if turn.system else []
        if turn.extends is not None:
            earlier, reply = tasks[turn.extends].result()
            answer = (turn.with_reply and reply.text) or "Done"
            messages = [*earlier, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": turn.text})
        own = {"messages": messages, "max_tokens": turn.max_tokens, "prompt_cache_key": session.key}
        return messages, await _send(client, body | own)

    tasks += [asyncio.create_task(send_turn(turn)) for turn in session.turns]
    replies = [reply for _, reply in await asyncio.gather(*tasks)]
    replies[0].session_s = time.monotonic() - began
    return replies


async def _send(client: httpx.AsyncClient, body: dict[str, Any]) -> Reply:
    reply = Reply(time.monotonic())
    try:
        await _stream_reply(client, body, reply)
    except (httpx.HTTPError, ValueError) as error:
        reply.failure = type(error).__name__
    return reply


async def _stream_reply(client: httpx.AsyncClient, body: dict[str, Any], reply: Reply) -> None:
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
                # Skip a first chunk with only the role. A later one counts even without text.
                if content or reply.chunk_times or choice.get("finish_reason"):
                    reply.chunk_times.append(time.monotonic())
                reply.text += content or ""
                if choice.get("finish_reason"):
                    reply.failure = None
