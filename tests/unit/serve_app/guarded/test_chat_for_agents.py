"""What agents ask of a chat. The tiny model has 1,024 tokens of context, about one a character."""

import openai
import pytest

QUESTION = {"role": "user", "content": "Go."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NOTE = "\n[Image left out: this model reads only text]\n"
CALL = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}


def prompt(server, *messages, **fields):
    tokens = server.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_max_tokens_is_a_ceiling_and_effort_is_accepted(server, name):
    reply = server.client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": "x" * 980}],
        reasoning_effort="high",
        extra_body={"ignore_eos": True, name: 32_000},
    )
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 1024)


@pytest.mark.parametrize("characters", [1020, 5000, 500_000])
def test_an_overflow_has_the_code_and_the_words_that_clients_know(server, characters):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "x" * characters}], stream=True
        )
    assert refusal.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 1024 tokens" in refusal.value.message


def test_an_image_is_a_note_in_or_after_a_result_and_refused_elsewhere(server):
    call = {"role": "assistant", "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": "a", "content": [IMAGE]}
    attached = {"role": "user", "content": [IMAGE]}
    assert prompt(server, QUESTION, call, result, attached).count(NOTE.strip()) == 2
    refusal = server.http.post("/v1/chat/completions", json={"messages": [attached]})
    assert (refusal.status_code, "only text" in refusal.text) == (400, True)


def test_an_answer_can_be_continued_or_the_generation_prompt_left_out(server):
    begun = {"role": "assistant", "content": "It is"}
    assert prompt(server, QUESTION, begun, continue_final_message=True).endswith("\nIt is")
    assert prompt(server, QUESTION, begun, add_generation_prompt=False).endswith("It is</s>")
    for last, more, param in (
        (begun, {"add_generation_prompt": True}, "continue_final_message"),
        (begun, {"response_format": {"type": "json_object"}}, "response_format"),
        (begun | {"tool_calls": [CALL]}, {}, "messages"),
    ):
        body = {"messages": [QUESTION, last], "continue_final_message": True, **more}
        assert server.http.post("/v1/chat/completions", json=body).json()["error"]["param"] == param
