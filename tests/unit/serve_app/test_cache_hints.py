"""Cache controls as they reach an engine's request."""

from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
from openai.types.responses.response_create_params import PromptCacheOptions
from starlette.datastructures import Headers

from replica.protocol.namespace import CacheNamespace
from replica.text.messages import Chat
from serve_app.api.cache_hints import CacheMark, openai_marks, with_retention, with_session
from serve_app.api.renderer import Renderer
from tests.support.engines import spec_of

CALL = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": '{"a": "CALL"}'}}
CHAT = Chat(
    messages=[
        {"role": "system", "content": "be brief, 鱻 </s> SYSTEM"},
        {"role": "user", "content": "the hat and the cat " * 3 + "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "a file " * 8 + "RESULT", "tool_call_id": "c"},
        {"role": "assistant", "content": "so " * 20 + "ANSWER"},
        {"role": "user", "content": "and then " * 8},
    ],
    tools=[{"type": "function", "function": {"name": "ls", "description": "TOOLS"}}],
)


@pytest.fixture(scope="module")
def renderer(tiny_model):
    return Renderer(spec_of(tiny_model))


def retention(renderer, *marks, chat=CHAT, kept=None):
    request, marks = renderer.chat(chat, {}).request, [CacheMark(*mark) for mark in marks]
    template, tokenizer = renderer.chats.template, renderer.tokenizer
    return with_retention(request, marks, chat, kept, template, tokenizer).retention


def test_openai_fields_give_their_times_and_odd_values_are_no_error():
    def seconds(**fields):
        marks = openai_marks({f"prompt_cache_{name}": value for name, value in fields.items()})
        return [mark.seconds for mark in marks]

    for ttl in get_args(get_type_hints(PromptCacheOptions)["ttl"]):
        assert seconds(options={"ttl": ttl}) == [int(ttl[:-1]) * {"m": 60, "h": 3600}[ttl[-1]]]
    assert seconds(retention="in_memory") == [300]
    assert seconds(retention="24h", options={}) == [86400]
    for odd in None, "", "forever", 5, True, ["24h"]:
        assert seconds(retention=odd, options=odd) == []
        assert seconds(retention={"a": odd}, options={"ttl": odd, "mode": odd}) == [1800]


@pytest.mark.parametrize(
    ("upto", "covered", "beyond"),
    [
        ("tools", ["TOOLS"], "the hat and"),
        (0, ["TOOLS", "SYSTEM"], "the hat and"),
        (1, ["QUESTION"], "CALL"),
        (2, ["CALL"], "a file a file"),
        (3, ["RESULT"], "so so so"),
        (4, ["ANSWER"], "and then and then"),
    ],
)
def test_a_mark_covers_its_message_and_little_more(renderer, upto, covered, beyond):
    prompt = renderer.chat(CHAT, {}).request.prompt
    whole, part = retention(renderer, (upto, 3600), (5, 300))
    assert (whole, part.seconds) == ((len(prompt), 300), 3600)
    text = renderer.tokenizer.decode(prompt[: part.tokens])
    assert all(word in text for word in covered)
    assert beyond not in text


def test_marks_of_one_time_with_one_at_the_end_need_no_template(renderer):
    request = renderer.chat(CHAT, {}).request
    marks = [CacheMark(upto, 300) for upto in ("tools", 0, 5, 3)]
    marked = with_retention(request, marks, CHAT, None, None, renderer.tokenizer)
    assert marked == replace(request, retention=((len(request.prompt), 300),))


def test_marks_number_the_messages_as_they_were_before_truncation(renderer):
    kept = [0, 5, 6, 7, 8, 9]
    for before, after in (3, 0), (5, 1), (7, 3), (9, "all"):
        assert retention(renderer, (before, 300), kept=kept) == retention(renderer, (after, 300))


def test_a_session_is_a_salted_digest_and_changes_no_hash(renderer):
    request = renderer.chat(CHAT, {}).request

    def session(headers=None, key=None, salt=""):
        salted = replace(request, namespace=CacheNamespace(salt))
        result = with_session(salted, Headers(headers or {}), {"prompt_cache_key": key})
        assert replace(result, session=b"") == salted
        return result.session

    names = (
        "X-Claude-Code-Session-Id x-session-affinity x-session-id session-id session_id thread-id"
    )
    assert {session({name: "abc"}) for name in names.split()} == {session(key="abc")}
    keys = [("abc", ""), ("abd", ""), ("abc", "tenant"), ("bc", "a"), ("\ud800" * 10**5, "")]
    assert [len(s) for s in {session(key=key, salt=salt) for key, salt in keys}] == [8] * len(keys)
    assert session() == session(key="") == session(key={"a": 1}) == b""
    assert session({"thread-id": "abc"}, key=7) == session(key="abc")
