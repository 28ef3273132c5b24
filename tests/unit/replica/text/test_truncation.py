"""`truncation: "auto"`: what is kept, and how much of each prompt the turn before has cached."""

import random
import re
from dataclasses import replace
from itertools import takewhile

import pytest

from replica.errors import RequestError
from replica.model_config.spec import resolve
from replica.settings import Settings
from replica.text.chat import ChatRenderer
from replica.text.messages import Chat
from replica.text.tokenizer import Tokenizer
from tests.support.models import REAL_MODEL
from tests.support.schemas import ADD

CONTEXT, ANSWER = 2048, 100
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def renderer():
    spec = resolve(Settings(model=REAL_MODEL, device="cpu", max_model_len=CONTEXT))
    return ChatRenderer(spec, Tokenizer(spec.files()))


def user(text):
    return {"role": "user", "content": text}


def exchange(kind, number, rng, words=30):
    """An assistant's turn, and what answers it."""
    text = " ".join(rng.choices(["the", "fox", "1984", "鱻"], k=rng.randrange(words)))
    if kind == "chat":
        return [{"role": "assistant", "content": text}, user(f"Question {number}?")]
    ids = [f"call_{number}_{n}" for n in range(2)]
    calls = [{"id": i, "function": {"name": "add", "arguments": f'{{"a": "{i}"}}'}} for i in ids]
    results = [{"role": "tool", "tool_call_id": i, "content": f"{i} {text}"} for i in ids[::-1]]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def conversation(kind, turns):
    rng = random.Random(0)
    return [SYSTEM, user("The task."), *(m for n in range(turns) for m in exchange(kind, n, rng))]


def auto(messages):
    return Chat(messages=messages, tools=[ADD], truncation="auto")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "turns", "words"), [("chat", 90, 50), ("agent", 60, 8)])
def test_a_growing_conversation_fits_and_mostly_hits(renderer, monkeypatch, kind, turns, words):
    renders, encode = [], renderer.template.encode
    monkeypatch.setattr(
        renderer.template, "encode", lambda *a, **k: renders.append(1) or encode(*a, **k)
    )
    rng, messages, before, reused, total = random.Random(0), [SYSTEM, user("The task.")], [], 0, 0
    for number in range(turns):
        messages = messages + exchange(kind, number, rng, words)
        renders.clear()
        rendered = renderer.render(auto(messages), ANSWER)
        assert len(rendered.tokens) <= CONTEXT - ANSWER
        assert len(renders) <= 4
        if rendered.kept is not None:
            assert len(rendered.tokens) > CONTEXT * 0.4
            assert (rendered.kept[0], rendered.kept[-1]) == (0, len(messages) - 1)
            assert messages[rendered.kept[1]]["role"] == "user"
            pairs = zip(before, rendered.tokens, strict=False)
            reused += len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
            total += len(rendered.tokens)
        before = rendered.tokens
    assert total > 30 * CONTEXT / 2
    print(f"{kind}: {reused / total:.0%} of the truncated prompts' tokens are reused")
    assert reused / total > 0.75


def test_the_cut_stays_put_while_the_conversation_grows(renderer):
    starts = [renderer.render(auto(conversation("chat", n))).kept[1] for n in range(80, 96, 2)]
    assert len(set(starts)) <= len(starts) / 2


def test_a_tool_loop_keeps_its_task_its_tools_and_whole_steps(renderer):
    messages = conversation("agent", 100)
    rendered = renderer.render(auto(messages))
    text = renderer._tokenizer.decode(rendered.tokens)
    assert all(part in text for part in ("Be brief.", '"name": "add"', "The task.", "call_99_0"))
    assert re.findall(r'"(call_\w+)"', text) == re.findall(r"<tool_response>\n(call_\w+)", text)
    assert "call_0_0" not in text
    assert len(rendered.tokens) <= CONTEXT * 7 // 8
    kept = [messages[index] for index in rendered.kept]
    assert rendered.tokens == renderer.render(Chat(messages=kept, tools=[ADD])).tokens


def test_a_late_result_keeps_its_call(renderer):
    *start, late = conversation("agent", 40)
    messages = [*start, *conversation("chat", 12)[2:], late]
    kept = renderer.render(auto(messages), 900).kept
    assert {len(start) - 2, len(messages) - 1} <= set(kept)


def test_later_instructions_stay_unless_they_crowd_out_the_conversation(renderer):
    for text, stays in ("In French.", True), ("In French. " * 300, False):
        messages = conversation("chat", 100)
        messages.insert(2, {"role": "system", "content": text})
        assert (2 in renderer.render(auto(messages)).kept) == stays


def test_a_conversation_that_fits_is_whole_and_one_token_more_is_cut(renderer):
    chat = auto(conversation("chat", 8))
    whole = renderer.render(replace(chat, truncation="disabled")).tokens
    assert renderer.render(chat, CONTEXT - len(whole)).tokens == whole
    assert len(renderer.render(chat, CONTEXT - len(whole) + 1).tokens) < len(whole)


def test_a_max_tokens_that_never_fits_drops_nothing(renderer):
    chat = auto(conversation("chat", 8))
    assert [renderer.render(chat, most).kept for most in (CONTEXT, 32_000)] == [None, None]


def test_an_old_message_of_any_size_is_dropped_but_the_last_is_never_cut(renderer):
    huge, chat = user("word " * 100_000), conversation("chat", 1)
    assert renderer.render(auto([SYSTEM, huge, *chat[1:]])).kept == [0, 2, 3, 4]
    with pytest.raises(RequestError, match="maximum context length is 2048"):
        renderer.render(auto([*chat, huge]))
