"""With a hybrid model's snapshots, chats reuse what they would if every block had one."""

import asyncio
from dataclasses import replace
from functools import partial
from os.path import commonprefix

import pytest

from replica.model_config.architecture import LinearAttentionShape
from replica.text.messages import Chat
from serve_app.api.cache_hints import CacheMark
from serve_app.api.messages.request import MessagesBody
from tests.support.api_clients import ChatClient, MessagesClient, ResponsesClient
from tests.support.engines import FakeWorker, Harness
from tests.unit.replica.text.formats.family import Family
from tests.unit.serve_app.turns.gateway import Fleet, Gateway
from tests.unit.serve_app.turns.test_turns import PLAIN, TOOL, Answer, speak, start

SYSTEM = {"role": "system", "content": "You edit files. " * 20}


@pytest.fixture(scope="module", params=["qwen3_5_think", "qwen3_coder_next"])
def hybrid(request, tmp_path_factory):
    family = Family(tmp_path_factory.mktemp("hybrid"), request.param)
    spec, shape = family.spec, LinearAttentionShape((0,), 1, 1, 8, 8, 4)
    settings = replace(spec.settings, kv_cache_tokens=32768, speculative_tokens=0, max_step_ms=1e6)
    architecture = replace(spec.architecture, windows=(0, 0), linear_attention=shape)
    return family, Gateway(replace(spec, settings=settings, architecture=architecture))


def reuse(spec, turns):
    """For each request with its answer: the tokens that it reuses, and the most that it could."""
    harness, seen, hits = Harness(spec, FakeWorker(spec, state_blocks=100)), [[]], []
    harness.engine.check = lambda: None
    for number, (request, answer) in enumerate(turns):
        # As after a failover, so that the answer is the given one.
        sampling, prompt = request.sampling._replace(max_tokens=len(answer)), [*request.prompt]
        resumed = replace(request, id=str(number), sampling=sampling, outputs={0: answer[:-1]})
        harness.engine.add_request(resumed)
        harness.drain()
        shared = max(len(commonprefix([prompt[:-1], old])) for old in seen)  # noqa: RUF071
        hits.append((harness.cached(str(number)), shared // 16 * 16))
        seen.append(prompt + answer[:-1])
    return hits


@pytest.mark.parametrize(
    ("api", "effort"), [(ChatClient, "high"), (MessagesClient, "high"), (ResponsesClient, "none")]
)
def test_every_turn_of_an_agent(hybrid, api, effort):
    (family, gateway), client, turns = hybrid, start(api, effort), []

    async def main():
        gateway.join(Fleet())
        for answer in [Answer(), Answer(2), Answer(0), Answer(), Answer(0), PLAIN]:
            sent = await gateway.send(client, partial(speak, family, answer))
            turns.append((sent.request, sent.answer))
            if not client.take(sent.reply, "The file has been changed."):
                client.ask("Change another one.")

    asyncio.run(main())
    for reused, possible in reuse(gateway.renderer.spec, turns)[1:]:
        assert reused == possible > 0


@pytest.mark.parametrize("thinking", [True, False])
def test_a_chat_wherever_its_prompt_ends_in_a_block(hybrid, thinking):
    renderer, turns, ends = hybrid[1].renderer, [], set()
    for words in range(18):
        asked = [{"role": "user", "content": f"{chr(65 + words)}: " + "x " * 20 + "\x01" * words}]
        later = [
            *asked,
            {"role": "assistant", "content": "No."},
            {"role": "user", "content": "Why?"},
        ]
        for messages in asked, later:
            chat = Chat(messages=messages, chat_template_kwargs={"enable_thinking": thinking})
            turns.append((renderer.chat(chat, {}).request, [5] * 20))
        ends.add(len(turns[-2][0].prompt) % 16)
    assert len(ends) == 16
    for reused, possible in reuse(renderer.spec, turns)[1::2]:
        assert reused == possible > 0


def user(text):
    return {"role": "user", "content": text * 40}


@pytest.mark.parametrize(
    ("first", "second", "marks"),
    [
        ([SYSTEM, user("One. ")], [SYSTEM, user("Two. ")], []),
        (
            [SYSTEM, user("One. "), {"role": "assistant", "content": "No."}, user("Well? ")],
            [SYSTEM, user("Two. ")],
            [],
        ),
        ([SYSTEM, user("Notes. "), user("One. ")], [SYSTEM, user("Notes. "), user("Two. ")], []),
        (
            [user("Notes. "), {"role": "assistant", "content": "Read."}, user("One. ")],
            [user("Notes. "), {"role": "assistant", "content": "Read."}, user("Two. ")],
            [CacheMark(1, 300)],
        ),
    ],
    ids=["system", "system, mid-conversation", "opening", "marked"],
)
def test_the_second_conversation_reuses_what_it_shares_with_the_first(hybrid, first, second, marks):
    renderer = hybrid[1].renderer
    for padding in range(0, 16, 3):
        tools = [TOOL | {"function": TOOL["function"] | {"description": "~" * padding}}]
        chats = (Chat(messages=messages, tools=tools) for messages in (first, second))
        turns = [(renderer.chat(chat, {}, marks).request, [5]) for chat in chats]
        reused, possible = reuse(renderer.spec, turns)[1]
        assert reused == possible > 0


def test_tools_that_come_before_the_system_prompt_are_reused_with_another(hybrid):
    renderer = hybrid[1].renderer
    systems = [{"role": "system", "content": text * 40} for text in ("Be brief. ", "Go on. ")]
    chats = [Chat(messages=[system, user("One. ")], tools=[TOOL]) for system in systems]
    reused, possible = reuse(renderer.spec, [(renderer.chat(c, {}).request, [5]) for c in chats])[1]
    assert reused == (possible if possible > 40 else 0)


@pytest.mark.parametrize("in_system", [True, False])
def test_a_cache_control_within_a_message(hybrid, in_system):
    renderer, turns = hybrid[1].renderer, []
    for rest in "One. ", "Two. ":
        marked = {
            "type": "text",
            "text": "A document.\n" * 40,
            "cache_control": {"type": "ephemeral"},
        }
        blocks = [marked, {"type": "text", "text": rest * 40}]
        body = {"system": blocks if in_system else "Be brief.", "max_tokens": 5}
        body["messages"] = [{"role": "user", "content": "Well?" if in_system else blocks}]
        (prompt,) = MessagesBody.parse(body).render(renderer)
        turns.append((prompt.request, [5]))
    reused, possible = reuse(renderer.spec, turns)[1]
    assert reused == possible > 40
