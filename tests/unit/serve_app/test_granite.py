"""A model that is trained to call tools, in its own format, with nothing forced."""

import anthropic
import pytest

from tests.support.serving.servers import standalone

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.slow
def test_the_anthropic_clients_tool_loop():
    cities = []

    @anthropic.beta_tool
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        return '{"celsius": 23}'

    with standalone(GRANITE, "--device=cpu", "--kv-cache-tokens=2048") as server:
        assert "Granite" in server.log.read_text().partition("Tool format")[2].partition("\n")[0]
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        call, answer = client.beta.messages.tool_runner(
            model=GRANITE,
            messages=[{"role": "user", "content": "What is the temperature in Paris?"}],
            tools=[get_temperature],
            max_tokens=40,
            max_iterations=2,
            extra_body={"temperature": 0},
        )
    assert cities == ["Paris"]
    assert (call.stop_reason, answer.stop_reason) == ("tool_use", "end_turn")
    assert "23" in answer.content[0].text
    usage = call.usage
    first_turn = usage.input_tokens + usage.cache_creation_input_tokens + usage.output_tokens
    assert answer.usage.cache_read_input_tokens >= (first_turn - 1) // 16 * 16
