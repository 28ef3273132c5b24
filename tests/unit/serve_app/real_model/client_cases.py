"""Agent frameworks against a running server. test_clients.py runs this in a process of its own."""

import asyncio
import os
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.models import REAL_MODEL

URL, QUESTION = os.environ["SERVER_URL"], "What is the weather in Paris?"


class Forecast(BaseModel):
    city: Literal["Paris", "Rome"]
    sunny: bool


def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    return f"It is sunny in {city}."


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk(api, streamed):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "include_usage": True}

    def then_answer(context, outputs):  # a model this small would call the tool for ever
        agent.model_settings.tool_choice = "none"
        return agents.ToolsToFinalOutputResult(is_final_output=False)

    agent = agents.Agent(
        name="forecaster",
        instructions="Use the tool, then report.",
        model=getattr(agents, api)(REAL_MODEL, AsyncOpenAI(base_url=URL, api_key="none")),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=80, **forced),
        tools=[agents.function_tool(get_weather)],
        output_type=Forecast,
        tool_use_behavior=then_answer,
        reset_tool_choice=False,
    )

    async def main():
        if not streamed:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result

    result = asyncio.run(main())
    assert result.final_output.city == "Paris"
    assert "It is sunny in Paris." in [getattr(item, "output", None) for item in result.new_items]
    assert result.raw_responses[-1].usage.input_tokens_details.cached_tokens > 100


def test_litellm():
    import litellm

    from tests.support.schemas import WEATHER

    litellm.telemetry = False
    where = {"model": f"openai/{REAL_MODEL}", "api_base": URL, "api_key": "none", "temperature": 0}
    messages = [{"role": "user", "content": QUESTION}]
    reply = litellm.completion(**where, messages=messages, response_format=Forecast)
    assert Forecast.model_validate_json(reply.choices[0].message.content).city == "Paris"
    forced = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    chunks = list(litellm.completion(**where, messages=messages, **forced, stream=True))
    (call,) = (message := litellm.stream_chunk_builder(chunks).choices[0].message).tool_calls
    assert call.function.arguments == '{"city": "Paris"}'
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}]
    reply = litellm.completion(**where, messages=messages, tools=[WEATHER], max_tokens=4)
    assert reply.usage.prompt_tokens_details.cached_tokens > 100


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(responses):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=REAL_MODEL,
        base_url=URL,
        api_key="none",
        temperature=0,
        max_tokens=60,
        use_responses_api=responses,
    )
    assert model.with_structured_output(Forecast).invoke(QUESTION).city == "Paris"
    weather = tool(get_weather)
    first, *rest = model.bind_tools([weather], tool_choice="get_weather").stream(QUESTION)
    (call,) = (message := sum(rest, first)).tool_calls
    assert call["args"] == {"city": "Paris"}
    reply = model.bind_tools([weather]).invoke([("user", QUESTION), message, weather.invoke(call)])
    assert reply.usage_metadata["input_token_details"]["cache_read"] > 100
