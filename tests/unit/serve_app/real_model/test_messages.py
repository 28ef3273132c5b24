"""/v1/messages through the `anthropic` client, against the same requests as chats."""

import json

import anthropic
import pydantic
import pytest

from tests.support.models import REAL_MODEL

QUESTION = [{"role": "user", "content": "Count from one to ten."}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


@pytest.fixture(scope="module")
def messages(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


@pytest.fixture(params=["whole", "streamed"])
def ask(request, messages):
    def create(extra=None, **fields):
        fields = {"model": REAL_MODEL, "max_tokens": 8, "messages": QUESTION} | fields
        fields["extra_body"] = {"temperature": 0} | (extra or {})
        if request.param == "whole":
            return messages.create(**fields)
        with messages.stream(**fields) as events:
            return events.get_final_message()

    return create


def test_a_message_is_the_chats_answer_and_shares_its_cache(ask, chat, request):
    system, salt = "Answer in words, not in digits. " * 5, {"cache_salt": request.node.name}
    turns = [{"role": "system", "content": system}, *QUESTION]
    expected = chat(messages=turns, max_tokens=8, extra_body=salt)
    reply = ask(salt, system=system)
    assert [block.text for block in reply.content] == [expected.choices[0].message.content]
    used, total = reply.usage, expected.usage.prompt_tokens
    assert used.cache_read_input_tokens == min(total // 16 * 16, total - 1)
    assert used.input_tokens + used.cache_read_input_tokens == total
    assert used.output_tokens == expected.usage.completion_tokens


def test_a_prefilled_turn_goes_on_to_a_stop_sequence(ask):
    begun = [*QUESTION, {"role": "assistant", "content": "One, two, three,"}]
    reply = ask(messages=begun, stop_sequences=["never", ", six"])
    assert (reply.content[0].text, reply.stop_sequence) == (" four, five", ", six")
    assert reply.stop_reason == "stop_sequence"


def test_a_forced_tool_is_called_once(ask):
    tools = [{"name": "weather", "input_schema": CITY}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    reply = ask(tools=tools, tool_choice=choice, max_tokens=60)
    assert [(block.name, block.input) for block in reply.content] == [("weather", {"city": "Oslo"})]
    assert reply.stop_reason == "tool_use"


def test_the_clients_tool_runner_goes_on_without_its_threads(server):
    @anthropic.beta_tool
    def now() -> str:
        """Tell the time."""
        return "Noon."

    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    runner = client.beta.messages.tool_runner(
        model=REAL_MODEL,
        max_tokens=40,
        messages=QUESTION,
        tools=[now],
        tool_choice={"type": "tool", "name": "now"},
        max_iterations=3,
        extra_body={"temperature": 0},
    )
    used = [reply.usage for reply in runner]
    totals = [usage.input_tokens + usage.cache_read_input_tokens for usage in used]
    assert totals[0] < totals[1] < totals[2]
    assert used[2].cache_read_input_tokens > totals[1] - 16


def test_structured_output_in_both_places(messages):
    class Answer(pydantic.BaseModel):
        done: bool

    asked = {"model": REAL_MODEL, "max_tokens": 30, "messages": QUESTION}
    assert isinstance(messages.parse(**asked, output_format=Answer).parsed_output, Answer)
    older = {"output_format": {"type": "json_schema", "schema": {"const": [7]}}}
    reply = messages.create(**asked, extra_body=older)
    assert (json.loads(reply.content[0].text), reply.stop_reason) == ([7], "end_turn")


def test_the_events_come_in_anthropics_order(messages):
    events = list(messages.create(model=REAL_MODEL, max_tokens=1, messages=QUESTION, stream=True))
    assert [event.type for event in events] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[-1].cache["reason"]
