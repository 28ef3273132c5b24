"""Structured output, tools and /v1/responses, through the official client."""

import json
from typing import Literal

import openai
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from tests.support.models import REAL_MODEL
from tests.support.schemas import ADD, SCHEMAS, WEATHER

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
REAL = {"model": REAL_MODEL, "temperature": 0}


class Forecast(BaseModel):
    city: Literal["Paris", "Rome"]
    sunny: bool


def test_parse_and_the_stream_helper_give_the_same_object(server):
    asked = REAL | {"messages": ASK, "response_format": Forecast, "n": 2}
    parsed = [c.message.parsed for c in server.client.chat.completions.parse(**asked).choices]
    with server.client.chat.completions.stream(**asked) as stream:
        assert [c.message.parsed for c in stream.get_final_completion().choices] == parsed
    assert parsed[0].city == "Paris"


def test_an_unsupported_schema_gets_a_400_with_the_cause(chat):
    form = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat(
            messages=ASK, response_format={"type": "json_schema", "json_schema": form}, stream=True
        )


@pytest.mark.slow
def test_200_answers_over_varied_schemas_validate(chat):
    reasons = []
    for seed, schema in enumerate(SCHEMAS):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        options = {"n": 10, "temperature": 1, "seed": seed, "max_tokens": 80}
        for choice in chat(messages=ASK, response_format=form, **options).choices:
            reasons.append(choice.finish_reason)
            if choice.finish_reason != "length":
                Draft202012Validator(schema).validate(json.loads(choice.message.content))
    print(f"{reasons.count('stop')} of {len(reasons)} valid, {reasons.count('length')} cut")
    assert (len(reasons), reasons.count("stop") > 170) == (200, True)


def test_a_tool_loop_streams_its_arguments_and_hits_the_cache(server, chat):
    asked = {
        "tools": [WEATHER, ADD],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
    }
    first = chat(messages=ASK, **asked)
    message, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments).keys() == {"a", "b"}

    with server.client.chat.completions.stream(messages=ASK, **asked, **REAL) as stream:
        deltas = [e.arguments_delta for e in stream if e.type.endswith("arguments.delta")]
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert "".join(deltas) == streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
    second = chat(messages=[*ASK, message, result], tools=asked["tools"], max_tokens=4)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 32
    assert second.cache == {"reason": "hit"}


def test_a_response_is_the_chats_answer_whole_or_streamed(server, chat):
    system = {"role": "system", "content": "Be brief."}
    expected = chat(messages=[system, *ASK], max_tokens=9)
    asked = REAL | {"instructions": "Be brief.", "input": ASK[0]["content"], "max_output_tokens": 9}
    whole, events = (
        server.client.responses.create(**asked),
        list(server.client.responses.create(**asked, stream=True)),
    )
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert whole.output_text == "".join(deltas) == expected.choices[0].message.content
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")
    assert whole.incomplete_details.reason == "max_output_tokens"
    assert whole.usage.total_tokens == expected.usage.total_tokens
    assert "reason" in events[-1].response.cache


def test_responses_with_a_schema_and_with_a_tool_loop(server):
    responses = server.client.responses
    assert responses.parse(**REAL, input=ASK, text_format=Forecast).output_parsed.city == "Paris"
    tools, choice = (
        [openai.pydantic_function_tool(Forecast)],
        {"type": "function", "name": "Forecast"},
    )
    with responses.stream(**REAL, input=ASK, tools=tools, tool_choice=choice) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.parsed_arguments.city, first.status) == ("Paris", "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noted."}
    history = [*ASK, call.model_dump(exclude={"parsed_arguments"}), result]
    second = responses.parse(**REAL, input=history, tools=tools, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 32


def test_responses_with_a_custom_tool_in_a_namespace(server):
    grammar = {"type": "grammar", "syntax": "regex", "definition": r'"(sun|rain)"\n'}
    tool = {"type": "custom", "name": "answer", "format": grammar}
    group = {"type": "namespace", "name": "chat", "description": "Talk.", "tools": [tool]}
    asked = REAL | {"tools": [group, {"type": "web_search"}], "max_output_tokens": 40}
    choice = {"type": "custom", "name": "answer"}
    with server.client.responses.stream(**asked, input=ASK, tool_choice=choice) as stream:
        deltas = [event.delta for event in stream if event.type.endswith("input.delta")]
        (call,) = (first := stream.get_final_response()).output
    assert (call.namespace, call.name, call.input) == ("chat", "answer", "".join(deltas))
    assert call.input in ('"sun"\n', '"rain"\n')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Noted."}
    asked |= {"input": [*ASK, call, result], "max_output_tokens": 1}
    cached = server.client.responses.create(**asked).usage.input_tokens_details.cached_tokens
    assert cached > first.usage.total_tokens - 32


def test_a_response_that_overflows_has_the_code_that_codex_knows(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(**REAL, input="word " * 9000, stream=True)
    assert refusal.value.code == "context_length_exceeded"
