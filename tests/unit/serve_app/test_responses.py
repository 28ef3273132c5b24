"""The translations of /v1/responses. The model's answers are given, and `openai` reads them."""

import json
from types import SimpleNamespace

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from replica.errors import RequestError
from replica.protocol.sampling_params import SamplingParams
from replica.text.messages import TextGrammar
from replica.text.output_parser import Piece
from replica.text.output_processor import Choice
from serve_app.api.responses.custom_input import InputReader
from serve_app.api.responses.reply import ResponsesFormatter
from serve_app.api.responses.request import ResponsesBody
from serve_app.client.events import ChoiceDelta, Finished, Progress, Usage
from serve_app.http.errors import ApiError

ASK = {"role": "user", "content": "Go on."}
READ = {"type": "function", "name": "read"}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "(?s).+"}
EDIT = {"type": "custom", "name": "edit", "format": GRAMMAR}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ, EDIT]}
SEARCH = {"type": "tool_search", "execution": "client"}
WEB = {"type": "web_search"}
TOOLS = [READ, FILES, SEARCH, WEB]
TEXT = 'say "é🦩"\\\n'
ANSWER = [
    ("reasoning", "Think."),
    ("content", "First"),
    ("call", "files__read"),
    ("arguments", '{"a": 1}'),
    ("content", ", then"),
    ("call", "files__edit"),
    ("arguments", json.dumps({"input": TEXT})),
    ("call", "tool_search"),
    ("arguments", '{"query": "b"}'),
]


class Exchange:
    """Stands in for the Renderer, and keeps the chat that it is given."""

    name = "m"

    def __init__(self, **fields):
        self.body = ResponsesBody.parse({"input": [ASK]} | fields)
        self.formatter = ResponsesFormatter(self.body, self.body.render(self), self)

    def chat(self, chat, options, marks):
        self.given = chat
        request = SimpleNamespace(sampling=SamplingParams())
        return SimpleNamespace(request=request, call_id=lambda _, number: f"call_{number}")

    def whole(self, pieces):
        return json.loads(b"".join(self.formatter.reply(finished(pieces))))

    def stream(self, pieces):
        """A character at a time, with a keep-alive before each."""
        for kind, text in pieces:
            for part in [text] if kind == "call" else text:
                yield self.formatter.keep_alive()
                yield from self.formatter.encode(Progress(deltas([(kind, part)])))
        yield from self.formatter.encode(finished([]))


def deltas(pieces, reason=None):
    choice = Choice([Piece(*piece) for piece in pieces], finish_reason=reason)
    return [ChoiceDelta(0, 0, False, choice, ())]


def finished(pieces):
    return Finished(deltas(pieces, "tool_calls"), Usage(1, 0, 1, 0), {"reason": "hit"})


def chat(**fields):
    return Exchange(**fields).given


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def test_the_model_sees_functions_and_no_hosted_tool():
    made = chat(tools=TOOLS)
    assert names(made.tools) == ["read", "files__read", "files__edit", "tool_search"]
    assert made.input_grammars == {"files__edit": TextGrammar("regex", "(?s).+")}
    assert "(?s).+" in made.tools[2]["function"]["description"]
    assert json.dumps(made.tools).count("On disk.") == 1


def test_names_that_collide_or_grow_too_long_lead_back_to_their_tools():
    pairs = ("a", "b__c"), ("a__b", "c"), ("a__", "b__c"), ("n" * 128, "x"), ("n" * 128, "y")
    tools = [FILES | {"name": group, "tools": [READ | {"name": name}]} for group, name in pairs]
    exchange = Exchange(tools=[*tools, READ | {"name": "a__b__c"}])
    flat = names(exchange.given.tools)
    assert (flat[-1], max(map(len, flat))) == ("a__b__c", 128)
    calls = exchange.whole([("call", name) for name in flat])["output"]
    assert [(call.get("namespace"), call["name"]) for call in calls] == [*pairs, (None, "a__b__c")]


def test_the_stream_helper_builds_the_reply_from_valid_events():
    raw = b"".join(Exchange(tools=TOOLS, stream=True).stream(ANSWER))
    valid = TypeAdapter(ResponseStreamEvent).validate_json
    events = [valid(line[6:]) for line in raw.splitlines() if line.startswith(b"data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type.endswith("call_input.delta")) == TEXT

    reply = httpx.Response(200, content=raw, headers={"content-type": "text/event-stream"})
    http = httpx.Client(transport=httpx.MockTransport(lambda _: reply))
    client = openai.OpenAI(base_url="http://127.0.0.1:9", api_key="none", http_client=http)
    with client.responses.stream(model="m", input="a") as stream:
        final = stream.get_final_response()
    _, _, read, _, edit, search = final.output
    assert final.output_text == "First, then"
    assert (read.namespace, read.name, read.arguments) == ("files", "read", '{"a": 1}')
    assert (edit.type, edit.namespace, edit.input) == ("custom_tool_call", "files", TEXT)
    assert (search.execution, search.arguments) == ("client", {"query": "b"})


def test_a_keep_alive_does_not_repeat_the_prompt():
    formatter = Exchange(instructions="a" * 9999, tools=TOOLS, stream=True).formatter
    formatter.keep_alive()  # which follows the opening events
    assert formatter.keep_alive().startswith(b"event: response.")
    assert len(formatter.keep_alive()) < 600


def test_a_failure_has_its_own_code():
    formatter = Exchange(stream=True).formatter
    last = formatter.encode_error(ApiError(503, "No.", code="server_stopping")).split(b"data: ")[-1]
    assert json.loads(last)["response"]["error"]["code"] == "server_stopping"


@pytest.mark.parametrize("dropped", ["", "content", "encrypted_content"])
def test_a_reply_sent_back_is_one_message_with_what_the_model_wrote(dropped):
    output = Exchange(tools=TOOLS, include=["reasoning.encrypted_content"]).whole(ANSWER)["output"]
    output[0].pop(dropped, None)
    _, turn = chat(tools=TOOLS, input=[ASK, *output]).messages
    wrote = Choice([Piece(*piece) for piece in ANSWER])
    assert (turn["content"], turn["reasoning_content"]) == (wrote.text, wrote.reasoning_content)
    assert [
        (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in turn["tool_calls"]
    ] == [(f"call_{n}", c.name, json.loads(c.arguments)) for n, c in enumerate(wrote.tool_calls)]


@settings(max_examples=150, deadline=None)
@given(st.text('a"\\u0\n\x00é🦩/'), st.booleans(), st.integers(1, 13))
def test_an_input_is_decoded_however_its_arguments_are_cut(text, ascii_only, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=ascii_only), InputReader()
    read = [reader.add(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(read) + reader.finish() == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"why": 1, "input": "a"}', "a"),
        ('{"patch": "a"}', '{"patch": "a"}'),
        (r'{"input": "\d\ud83ea\u12', r"\d?a"),
    ],
)
def test_an_input_that_is_written_badly(arguments, text):
    reader = InputReader()
    assert reader.add(arguments) + reader.finish() == text


def test_tools_that_come_later_leave_the_prompts_start_alone():
    late = READ | {"name": "late", "description": "Waits.", "defer_loading": True}
    call = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "b"}}
    found = {"type": "tool_search_output", "call_id": "a", "tools": [FILES, late]}
    added = {"type": "additional_tools", "role": "developer", "tools": [READ]}
    first = chat(tools=[SEARCH, late])
    later = chat(tools=[SEARCH, late], input=[ASK, call, found, call, found, added])
    assert (later.tools, names(first.tools)) == (first.tools, ["tool_search"])
    assert names(later.loaded_tools) == ["late", "files__read", "files__edit", "read"]
    assert all(text in later.messages[2]["content"] for text in ("On disk.", "Waits.", "(?s).+"))
    assert (later.messages[-1]["role"], [*later.input_grammars]) == ("system", ["files__edit"])


def test_tools_that_could_not_be_found_later_are_listed_at_once():
    late = READ | {"defer_loading": True}
    assert names(chat(tools=[late, {"type": "tool_search"}]).tools) == ["read"]
    assert names(chat(input=[{"type": "additional_tools", "tools": [READ]}, ASK]).tools) == ["read"]


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        (READ, ["read"]),
        (READ | {"namespace": "files"}, ["files__read"]),
        ({"type": "custom", "name": "edit"}, ["files__edit"]),
        (SEARCH, ["tool_search"]),
        (FILES, ["files__read", "files__edit"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [WEB, READ]}, ["read"]),
    ],
)
def test_tool_choice(choice, allowed):
    made = chat(tools=TOOLS, tool_choice=choice).tool_choice
    assert names(made.get("allowed_tools", {"tools": [made]})["tools"]) == allowed


def test_a_history_from_another_server():
    summary = [{"type": "summary_text", "text": "In short."}]
    shown = [{"type": "input_text", "text": "See:"}, {"type": "input_image", "image_url": "data:"}]
    made = chat(
        reasoning={"effort": "high"},
        text={"verbosity": "low"},
        input=[
            {"type": "compaction", "encrypted_content": "gAAAA"},
            {"type": "reasoning", "encrypted_content": "gAAAA", "summary": summary},
            {"type": "web_search_call", "action": {"type": "search"}},
            {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
            {"type": "function_call_output", "call_id": "a", "output": shown},
            {"type": "agent_message", "author": "Ann", "content": shown[:1]},
            {"type": "configuration_update", "reasoning": {"effort": "none"}},
        ],
    )
    compacted, turn, result, message = made.messages
    assert "compacted" in compacted["content"]
    assert (turn["reasoning_content"], names(turn["tool_calls"])) == ("In short.", ["local_shell"])
    assert result["content"].startswith("See:\n[Image left out")
    assert (message["content"], made.reasoning_effort) == ("Message from Ann:\nSee:", "none")


def test_fields_that_an_item_or_tool_does_not_have_are_ignored():
    stray = {"tools": 1, "format": 2, "execution": 3, "input": 4, "text": 5, "id": "a"}
    assert chat(input=[ASK | stray], tools=[READ | stray]) == chat(tools=[READ])


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "nothing is stored"),
        ({"input": [{"id": "a"}]}, "input[0]", "nothing is stored"),
        (
            {"input": [{"type": "custom_tool_call", "call_id": "a", "name": "b"}]},
            "input[0].input",
            "",
        ),
        ({"input": [{"type": ["a"]}]}, "input[0].type", ""),
        ({"tools": TOOLS, "tool_choice": WEB}, "tool_choice", "hosted"),
        ({"tools": [WEB], "tool_choice": "required"}, "tool_choice", "hosted"),
        ({"tools": [FILES, FILES | {"name": "b"}], "tool_choice": READ}, "tool_choice", "several"),
        ({"tools": TOOLS, "tool_choice": {"name": []}}, "tool_choice", "not in tools"),
        ({"tools": [WEB, READ, EDIT | {"name": "read"}]}, "tools[2].name", "Two tools"),
        ({"tools": [FILES | {"tools": [READ | {"name": "a b"}]}]}, "tools[0].tools[0].name", ""),
        ({"tools": [EDIT | {"format": {"type": "grammar"}}]}, "tools[0].format", "syntax"),
        ({"tools": [FILES | {"tools": [READ] * 1024}]}, "tools", "1024"),
    ],
)
def test_refusals(fields, param, said):
    with pytest.raises(RequestError) as refusal:
        chat(**fields)
    assert (refusal.value.param, said in refusal.value.message) == (param, True)
