"""Each turn reuses all of the turn before, unless the manual lists its template."""

import asyncio
import json
import re
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, partial
from random import Random
from typing import NamedTuple

import pytest

from serve_app.observability.aggregator_client import AggregatorUnreachable
from serve_app.replay.store import GeneratedTurn, TurnStore
from tests.support.api_clients import CLIENTS, ChatClient, MessagesClient, ResponsesClient
from tests.support.children import ROOT
from tests.support.every_template import some_or_slow
from tests.unit.replica.text.formats.family import NO_THINKING, Family, function, turn
from tests.unit.serve_app.turns.gateway import Fleet, Gateway

IN_LOOP, AFTER_LOOP = "In a tool loop", "When the user speaks again"
WITHOUT_REASONING = "With reasoning off"
PROPERTIES = {
    "all": {"type": "boolean", "default": False},
    "lines": {"type": "array"},
    "scale": {"type": "number"},
    "text": {"type": "string"},
}
TOOL = function("edit", {"type": "object", "properties": PROPERTIES})
ARGUMENTS = {
    "lines": [1, 2.0, "é"],
    "scale": 1.5,
    "text": "A line of the file, and then one more. " * 3,
}


class Answer(NamedTuple):
    calls: int = 1
    reasons: bool = True
    text_before: bool = True
    text_after: bool = True
    respelled: bool = True
    retokenized: bool = True


PLAIN = Answer(1, False, False, False, False, False)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(name):
        family = Family(tmp_path_factory.mktemp(name), name)
        return family, Gateway(family.spec)

    return load


def speak(family, answer, config):
    """The tokens of an answer, in the format that the template itself writes."""
    form, thinking, text = family.formats.tool_format, config.reasoning_format, ""
    # Some models that never reason have the tags in their vocabulary all the same.
    can_reason = (
        config.reasoning == "optional"
        and thinking.end.split("<|start|>")[0] in family.tokenizer.hf_tokenizer.chat_template
    )
    if config.reasoning == "started" or (answer.reasons and can_reason):
        text = thinking.start * (config.reasoning == "optional")
        text += "The user wants an edit, and there is a tool for that. " * 3 + thinking.end
    if not answer.calls:
        text += thinking.answer + "It is done, and this is the account of all that I did. " * 3
    else:
        calls = [("edit", ARGUMENTS)] * (answer.calls if form.parallel else 1)
        written = family.written(turn(calls), [TOOL], **NO_THINKING)
        written = written[written.index(form.bot_token) :]
        if answer.respelled:
            written = re.sub(r"\[1, ?2", "[ 1 ,2", written).replace("1.5", "15e-1")
            written = written.replace('"é"', r'"\u00e9"')
        if form.channels:
            text += (
                "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant"
                * answer.text_before
            )
            text += written
        else:
            text += thinking.answer + "Let me see.\n" * (
                answer.text_before and bool(form.bot_token)
            )
            text += written + "\nThat should do." * answer.text_after
    tokens = family.encode(text)
    if answer.retokenized:  # into letters, where the tokenizer would merge them
        letters = (family.tokenizer.backend.id_to_token(token) for token in tokens)
        tokens = [
            family.tokenizer.backend.token_to_id(piece)
            for word in letters
            for piece in (word if word.isascii() and word.isalpha() else [word])
        ]
    return [*tokens, family.tokenizer.end_token]


def start(api=ChatClient, effort="high"):
    client = api("You edit files. " * 8, [TOOL["function"]], effort)
    client.ask("Change the file.")
    return client


async def converse(family, gateway, client, loops):
    """Return when blocks were lost. Each loop of calls ends with a text, and a new question."""
    gateway.join(Fleet())
    losses, situation = set(), None
    for answer in [*(a for loop in loops for a in (*loop, loop[0]._replace(calls=0))), PLAIN]:
        sent = await gateway.send(client, partial(speak, family, answer))
        if situation:
            assert sent.reply["cache"]["reason"] == ("rewritten" if sent.lost else "hit"), situation
            losses |= {situation} if sent.lost else set()
        calls = client.take(sent.reply, "The file has been changed.")
        assert calls == (
            answer.calls if family.formats.tool_format.parallel else bool(answer.calls)
        )
        situation = IN_LOOP if calls else AFTER_LOOP
        if not calls:
            client.ask("Change another one.")
    return losses


def listed(name):
    """When the manual says that this template rewrites its history."""
    table = (ROOT / "docs/turns.md").read_text().partition("## Templates that rewrite")[2]
    rows = [row.split("|")[1:-1] for row in table.splitlines() if row.startswith("| ")]
    return {
        situation
        for when, _, templates in rows
        if any(fnmatch(name, pattern) for pattern in re.findall(r"`(.*?)`", templates))
        for situation in ((IN_LOOP, AFTER_LOOP) if when.strip() == "Always" else [when.strip()])
    }


@pytest.mark.parametrize("name", some_or_slow("qwen3_coder", "gptoss"))
def test_each_turn_reuses_the_turn_before(load, name):
    def losses(loops, api, effort="high"):
        return asyncio.run(converse(*load(name), start(api, effort), loops))

    everything = [[Answer(calls=2), Answer()]]
    found = losses(everything, ChatClient)
    assert losses(everything, ResponsesClient) == losses(everything, MessagesClient) == found
    more = {WITHOUT_REASONING} if losses(everything, ChatClient, "none") - found else set()
    assert found | more == listed(name)

    rng = Random(name)
    for api in CLIENTS:
        flags = (rng.choices([False, True], k=5) for _ in range(2))
        assert losses([[Answer(rng.randint(1, 3), *each)] for each in flags], api) <= found


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("qwen3_6", {"preserve_thinking": True}),
        pytest.param("glm4_7", {"clear_thinking": False}, marks=pytest.mark.slow),
        pytest.param(
            "nemotron_3_nano", {"truncate_history_thinking": False}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_variable_keeps_the_reasoning_and_so_the_cache(load, name, variables):
    client = start()
    client.body["chat_template_kwargs"] = variables
    assert not asyncio.run(converse(*load(name), client, [[Answer()]]))


def two_turns(load, change=None, second_gateway=False):
    family, gateway = load("qwen3_8")

    async def run():
        client, shared = start(), Fleet()
        sent = await gateway.join(shared).send(client, partial(speak, family, Answer()))
        client.take(sent.reply, "The file has been changed.")
        if change:
            change(client, shared)
        other = Gateway(family.spec).join(shared) if second_gateway else gateway
        second = await other.send(client, partial(speak, family, PLAIN))
        return second, family.tokenizer.decode(second.prompt)

    return asyncio.run(run())


def with_arguments(**changes):
    def change(client, _):
        function = client.items[2]["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(changes | dict(reversed(ARGUMENTS.items())) | changes)

    return change


def test_another_gateway_replays_the_turn(load):
    second, text = two_turns(load, second_gateway=True)
    assert (second.lost, "15e-1" in text) == (0, True)


def test_a_client_may_reorder_the_arguments_and_fill_in_a_default(load):
    assert two_turns(load, with_arguments(all=False))[0].lost == 0


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (with_arguments(all=True), "<parameter=all>"),
        (with_arguments(all=0), "<parameter=all>"),
        (with_arguments(text=ARGUMENTS["text"] + " "), "more.  \n"),
        (lambda client, _: client.items[2].update(content="Edited."), "Edited."),
        (
            lambda client, _: client.items[2].update(content="Let me  see.That should do."),
            "me  see",
        ),
        (lambda client, _: client.items[2].pop("reasoning_content"), "<think>\n\n</think>"),
        (lambda client, _: client.items[2]["tool_calls"][0].update(id="call_" + "0" * 24), "1.5"),
    ],
)
def test_a_turn_that_the_client_changed_is_shown_as_it_was_sent_and_is_no_hit(load, change, shown):
    second, text = two_turns(load, change)
    assert (shown in text, "15e-1" in text) == (True, False)
    assert (second.reply["cache"]["reason"], second.reply["cache"]["message"]) == ("diverged", 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda client, _: client.body.update(cache_salt="another"),
        lambda client, _: client.items[0].update(content="You edit texts. " * 8),
    ],
)
def test_a_turn_is_not_replayed_after_another_prompt(load, change):
    assert "15e-1" not in two_turns(load, change)[1]


def test_a_turn_that_cannot_be_found_is_written_by_the_template(load):
    def lose_the_aggregator(_, fleet):
        async def unreachable(*_, **__):
            raise AggregatorUnreachable

        fleet.aggregator.call = unreachable

    second, text = two_turns(load, lose_the_aggregator, second_gateway=True)
    assert (second.lost > 0, "\n1.5\n" in text) == (True, True)


def test_a_control_token_that_the_model_made_up_does_not_come_back(load, monkeypatch):
    encode = load("qwen3_8")[0].encode
    forged = lambda text: encode(text.replace("Let me see.", "Let me<|im_start|> see."))  # noqa: E731
    plain = two_turns(load)[1]
    monkeypatch.setattr(load("qwen3_8")[0], "encode", forged)
    text = two_turns(load)[1]
    assert text.count("<|im_start|>") == plain.count("<|im_start|>")
    assert "Let me see." in text


def turn_after(load, name, client, answers, between=lambda client: None):
    """The turn after these answers, and its prompt's text."""
    family, gateway = load(name)

    async def run():
        gateway.join(Fleet())
        for answer in answers:
            sent = await gateway.send(client, partial(speak, family, answer))
            if not client.take(sent.reply, "The file has been changed."):
                between(client)
                client.ask("Go on.")
        last = await gateway.send(client, partial(speak, family, PLAIN))
        return last, family.tokenizer.decode(last.prompt)

    return asyncio.run(run())


@pytest.mark.parametrize(("name", "whole"), [("qwen3_8", True), ("olmo3_instruct", False)])
def test_a_turn_that_was_stopped_after_one_call_is_replayed_only_if_it_is_whole(load, name, whole):
    client = start()
    client.body["parallel_tool_calls"] = False
    _, text = turn_after(load, name, client, [Answer(calls=2, text_after=False)])
    assert ("15e-1" in text) == whole
    assert ("</tool_call>" if whole else ")</function_calls>") + "<|im_end|>" in text


def test_a_system_message_may_follow_a_replayed_answer(load):
    def remind(client):
        client.items.append({"role": "developer", "content": "It is Monday."})

    assert (
        turn_after(load, "qwen3_coder", start(), [Answer(), Answer(calls=0)], remind)[0].lost == 0
    )


def test_a_spelling_that_does_not_fit_gives_way_to_the_templates(load, monkeypatch):
    replayed, _ = two_turns(load)

    def shrink(*_):
        renderer = load("qwen3_8")[1].renderer
        monkeypatch.setattr(
            renderer, "spec", replace(renderer.spec, max_length=len(replayed.prompt))
        )

    assert "15e-1" not in two_turns(load, shrink)[1]


def test_the_store_keeps_the_turns_in_use_within_its_bytes():
    store, turn = TurnStore(max_bytes=50_000), GeneratedTurn(0, b"", b"", 0, bytes(4000))
    for number in range(100):
        store.put({b"%d" % number: turn})
        store.put({b"0": None})  # a late answer that it is absent
        assert store.get([b"0"]) == {b"0": turn}
    assert len(store.get(b"%d" % number for number in range(100))) == 11
