"""What the `anthropic` client makes of a given output, whole and streamed a token at a time."""

import json

import anthropic
import httpx2
import pytest

from replica.model_config.spec import resolve
from replica.protocol.outputs import EngineOutput
from replica.settings import Settings
from replica.text.output_processor import Choice
from serve_app.api.messages.reply import MessagesFormatter
from serve_app.api.messages.request import MessagesBody
from serve_app.api.renderer import Renderer
from serve_app.client.events import ChoiceDelta, Finished, Progress, Usage
from serve_app.http.admission import server_stopping
from tests.support.templates import save_family

CACHED = 16
QUESTION = {"role": "user", "content": "Go."}
ASKED = {"model": "m", "max_tokens": 999, "tools": [{"name": "f", "input_schema": {}}]}


def call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("qwen3"), "qwen3")
    settings = Settings(model=str(folder), load_format="dummy", served_model_name="m")
    return Renderer(resolve(settings))


class Recital:
    """A client whose server always generates `output`."""

    def __init__(self, renderer, output, finish="stop"):
        self._renderer, self._finish = renderer, finish
        self._tokens = renderer.tokenizer.encode(output)
        http = httpx2.Client(transport=httpx2.MockTransport(self._answer))
        self.messages = anthropic.Anthropic(
            api_key="none", base_url="http://127.0.0.1", http_client=http, max_retries=0
        ).messages

    def _answer(self, request):
        body = MessagesBody.parse(json.loads(request.content))
        (self.prompt,) = body.render(self._renderer)
        formatter = MessagesFormatter(body, [self.prompt], self._renderer)
        processor = self._renderer.output_processor(self.prompt)
        (choice,) = processor.choices
        sent, given = [*formatter.encode(Progress([])), formatter.keep_alive()], 0
        for token in self._tokens:
            processor.add(EngineOutput("", 0, [token], (), (), CACHED, None))
            if body.stream:
                new, given = Choice(choice.pieces[given:]), len(choice.pieces)
                sent += formatter.encode(Progress([ChoiceDelta(0, 0, False, new, (), CACHED)]))
        if self._finish == "error":
            sent.append(formatter.encode_error(server_stopping()))
            return httpx2.Response(200, content=b"".join(sent))
        processor.add(EngineOutput("", 0, [], (), (), CACHED, self._finish))
        self.choice = choice
        new = Choice(choice.pieces[given:], [], [], [], choice.finish_reason, choice.stop_string)
        usage = Usage(len(self.prompt.request.prompt), CACHED, processor.num_tokens, 0)
        last = Finished([ChoiceDelta(0, 0, False, new, (), CACHED)], usage, {"reason": "hit"})
        pieces = [*sent, *formatter.encode(last)] if body.stream else formatter.reply(last)
        headers = {} if body.stream else {"content-type": "application/json"}
        return httpx2.Response(200, headers=headers, content=b"".join(pieces))

    def ask(self, stream, **fields):
        """The reply, once it has been checked that sending it back gives the same turn."""
        if stream:
            with self.messages.stream(**ASKED, messages=[QUESTION], **fields) as events:
                assert next(events).message.usage.cache_read_input_tokens == CACHED
                reply = events.get_final_message()
        else:
            reply = self.messages.create(**ASKED, messages=[QUESTION], **fields)
        anthropic.types.Message.model_validate(reply.to_dict())
        assert reply.usage.input_tokens + CACHED == len(self.prompt.request.prompt)
        choice, first = self.choice, self.prompt
        self.messages.create(**ASKED, messages=[QUESTION, reply.to_param(), QUESTION])
        self.turn = turn = self.prompt.origin.chat.messages[1]
        assert turn["content"] == choice.text
        assert turn.get("reasoning_content", "") == choice.reasoning_content
        ids = [called["id"] for called in turn.get("tool_calls", ())]
        assert ids == [first.call_id(0, number) for number in range(len(choice.tool_calls))]
        return reply


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_reasoning_text_and_calls_come_back_as_they_went(renderer, stream, display):
    output = f"<think>\nHm, 鱻.\n</think>\n\nFirst{call({})}" + call('{"a":["🦩\u2028"]}') + "Then"
    reply = Recital(renderer, output).ask(stream, thinking={"type": "adaptive", "display": display})
    thinking, first, empty, full, then = reply.content
    assert thinking.thinking == ("Hm, 鱻." if display == "summarized" else "")
    assert (first.text, empty.input, full.input, then.text) == (
        *("First", {}),
        *({"a": ["🦩\u2028"]}, "Then"),
    )
    assert reply.stop_reason == "tool_use"


@pytest.mark.parametrize(
    "arguments",
    ["{'a': 1}", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"a":' * 70 + "1" + "}" * 70],
)
def test_broken_arguments_are_an_object_that_no_tool_would_take(renderer, stream, arguments):
    recital = Recital(renderer, call(arguments))
    (block,) = recital.ask(stream).content
    assert block.input == {"INVALID_JSON": arguments}
    if "'" in arguments:
        assert recital.turn["tool_calls"][0]["function"]["arguments"] == arguments


def test_a_raw_line_break_in_a_string_is_not_broken(renderer, stream):
    (block,) = Recital(renderer, call('{"a": "b\nc"}')).ask(stream).content
    assert block.input == {"a": "b\nc"}


@pytest.mark.parametrize(("finish", "reason"), [("length", "max_tokens"), ("stop", "tool_use")])
def test_a_call_that_is_cut(renderer, stream, finish, reason):
    reply = Recital(renderer, call('{"a": 123}').partition("3")[0], finish).ask(stream)
    assert (reply.content[0].input, reply.stop_reason) == ({"INVALID_JSON": '{"a": 12'}, reason)


@pytest.mark.parametrize(("output", "kinds"), [("", []), ("<think>a</think>", ["thinking"])])
def test_no_text_block_is_empty(renderer, stream, output, kinds):
    reply = Recital(renderer, output).ask(stream)
    assert ([block.type for block in reply.content], reply.stop_reason) == (kinds, "end_turn")


def test_an_error_in_a_stream_is_raised(renderer):
    events = Recital(renderer, "a", "error").messages.create(
        **ASKED, messages=[QUESTION], stream=True
    )
    with pytest.raises(anthropic.APIStatusError) as failure:
        list(events)
    assert failure.value.body["error"]["type"] == "overloaded_error"


@pytest.mark.parametrize(
    ("more", "streams"),
    [({}, False), ({"eager_input_streaming": True}, True), ({"strict": True}, True)],
)
def test_input_streams_if_it_is_enforced_or_the_tool_asks_for_that(renderer, more, streams):
    asked = ASKED | {"tools": [ASKED["tools"][0] | more], "messages": [QUESTION]}
    with Recital(renderer, call('{"a": "some text"}')).messages.stream(**asked) as events:
        deltas = [event.partial_json for event in events if event.type == "input_json"]
    assert (json.loads("".join(deltas)), len(deltas) > 5) == ({"a": "some text"}, streams)
