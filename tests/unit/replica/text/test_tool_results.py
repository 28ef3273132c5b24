"""Results are paired with calls by id, whatever their order and whatever lies between them."""

from itertools import permutations

import pytest

from replica.errors import RequestError
from replica.text.template.tool_results import NO_RESULT, Pairing

USER = {"role": "user", "content": "user"}
SYSTEM = {"role": "system", "content": "system"}
SAID = {"role": "assistant", "content": "said"}


def calls(*ids, names="fff"):
    listed = [
        {"id": id_, "function": {"name": name, "arguments": f'{{"n": {n}}}'}}
        for n, (id_, name) in enumerate(zip(ids, names, strict=False))
    ]
    return {"role": "assistant", "content": "calls", "tool_calls": listed}


def result(call_id, content=None, **more):
    return {"role": "tool", "tool_call_id": call_id, "content": content or call_id.upper(), **more}


def contents(*messages):
    return [message["content"] for message in Pairing(list(messages)).in_call_order()]


A, B, C = map(result, "abc")


@pytest.mark.parametrize("rest", [*permutations([A, B, C, SYSTEM])])
def test_results_follow_their_calls_in_order(rest):
    assert contents(calls(*"abc"), *rest) == ["calls", "A", "B", "C", "system"]


CASES = {
    "a gap": ([calls(*"abc"), B], ["calls", NO_RESULT, "B"]),
    "no result at all": ([calls(*"ab"), USER], ["calls", "user"]),
    "two for a call": ([calls(*"ab"), A, B, result("a", "more")], ["calls", "A\nmore", "B"]),
    "a message for each call": ([calls("a"), calls("b"), B, A], ["calls", "A", "calls", "B"]),
    "a gap over messages": ([calls("a"), calls("b"), B], ["calls", NO_RESULT, "calls", "B"]),
    "text after the calls": ([calls(*"ab"), SAID, B, A], ["calls", "said", "A", "B"]),
    "ids used again": (
        [calls(*"ab"), B, A, calls(*"ba"), result("a", "2"), result("b", "1")],
        ["calls", "A", "B", "calls", "1", "2"],
    ),
    "one id for all": ([calls(*"aa"), result("a", "1"), result("a", "2")], ["calls", "1", "2"]),
    "no ids": ([calls("", ""), result("", "1"), result(None, "2")], ["calls", "1", "2"]),
    "ids on results only": ([calls("", ""), B, A], ["calls", "B", "A"]),
    "one id is enough": ([calls(*"ab"), result("", "2"), A], ["calls", "A", "2"]),
    "names for ids": (
        [calls("", "", names="fg"), result("", "2", name="g"), result("", "1", name="f")],
        ["calls", "1", "2"],
    ),
    "a call that the client dropped": ([A, USER], ["A", "user"]),
    "a late result": (
        [calls(*"ab"), A, calls("c"), B, C],
        ["calls", "A", "calls", "C", 'Result of the earlier call f({"n": 1}):\nB'],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_can_be_told_is_paired(case):
    messages, expected = CASES[case]
    assert contents(*messages) == expected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([calls(*"ab"), A, C], r"messages\[2\] answers 'c', but no call has that id"),
        ([calls(*"ab"), result("", "1")], "1 such results for 2 unanswered calls"),
        ([calls(*"aa"), A], "1 such results for 2"),
        ([calls(*"ab"), A, B, result("", "1")], r"messages\[3\] has no id"),
    ],
)
def test_what_cannot_be_told_is_refused_with_the_cause(messages, cause):
    with pytest.raises(RequestError, match=cause):
        contents(*messages)
