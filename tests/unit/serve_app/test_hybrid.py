"""A server with a hybrid model."""

import pytest

from tests.support.engines import prompt_of
from tests.support.families import save_family
from tests.support.models import save_tokenizer
from tests.support.serving.servers import standalone


@pytest.mark.slow
def test_reuse_and_its_reasons_as_explained_and_as_served(tmp_path):
    model = save_tokenizer(save_family(tmp_path, "qwen3_5_text", max_position_embeddings=2048))

    def ask(path, **body):
        explained = server.http.post("/v1/cache/explain", json=body).raise_for_status().json()
        reply = server.http.post(path, json=body | {"max_tokens": 2}).raise_for_status().json()
        served = reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["cache"]["reason"]
        assert (explained["cached_tokens"], explained["cache"]["reason"]) == served
        return served

    with standalone(model, "--kv-cache-tokens=8192") as server:
        prompts = [
            prompt_of(480) + prompt_of(length, n) for n, length in enumerate((600, 30, 32), 1)
        ]
        assert [ask("/v1/completions", prompt=prompt) for prompt in [*prompts, prompts[2]]] == [
            (0, "new"),
            (0, "no_snapshot"),
            (480, "hit"),
            (496, "hit"),
        ]
        system = {"role": "system", "content": "x" * 470}
        chats = [[system, {"role": "user", "content": letter * 40}] for letter in "ab"]
        assert [ask("/v1/chat/completions", messages=chat) for chat in chats] == [
            (0, "new"),
            (480, "hit"),
        ]
