"""Beam search and embeddings, as vLLM's clients ask for them."""

import openai
import pytest
from safetensors import safe_open

from replica.model_config.files import ModelFiles
from tests.support.models import REAL_MODEL
from tests.unit.replica.test_prompt_embeds import saved


def test_beams_come_best_first_whole_or_streamed(complete):
    asked = {"prompt": "The capital of France is", "n": 3, "max_tokens": 8, "logprobs": 0}
    asked["extra_body"] = {"use_beam_search": True, "length_penalty": 0}
    choices = complete(**asked).choices
    scores = [sum(choice.logprobs.token_logprobs) for choice in choices]
    assert scores == sorted(set(scores), reverse=True)
    assert "Paris" in choices[0].text
    assert [c.choices[0].text for c in complete(**asked, stream=True)] == [c.text for c in choices]


def test_embeddings_answer_as_their_tokens_do_and_are_reused(server, complete):
    text = "A bee, a wasp and an ant met in a garden. " * 6 + "The capital of France is"
    tokens = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    with safe_open(ModelFiles(REAL_MODEL).weights()[0], "pt") as file:
        embeds = {"prompt_embeds": saved(file.get_tensor("model.embed_tokens.weight")[tokens])}
    expected = complete(prompt=tokens, logprobs=0).choices[0]
    for cached in 0, (len(tokens) - 1) // 16 * 16:
        reply = complete(prompt=None, logprobs=0, extra_body=embeds)
        assert reply.choices[0].logprobs.token_logprobs == expected.logprobs.token_logprobs
        assert reply.usage.prompt_tokens == len(tokens)
        assert reply.usage.prompt_tokens_details.cached_tokens == cached
    with pytest.raises(openai.BadRequestError, match="echo needs tokens"):
        complete(prompt="", echo=True, extra_body=embeds)
