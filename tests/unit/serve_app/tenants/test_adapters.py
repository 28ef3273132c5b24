"""LoRA adapters over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.adapters import peft_logprobs
from tests.support.engines import prompt_of
from tests.unit.serve_app.tenants.conftest import client_of

NAMES = ["tiny", "sql", "poems"]


def test_model_chooses_an_adapter_with_a_cache_of_its_own(server, tiny_model):
    prompt = prompt_of(50, seed=3)

    def complete(name):
        options = {"max_tokens": 4, "temperature": 0, "logprobs": 0}
        extra = {"return_token_ids": True, "ignore_eos": True}
        return server.client.completions.create(
            model=name, prompt=prompt, extra_body=extra, **options
        )

    first = [*map(complete, NAMES)]
    with ThreadPoolExecutor() as threads:  # two adapters, and one slot
        again = [*threads.map(complete, NAMES)]
    for name, cold, warm in zip(NAMES, first, again, strict=True):
        adapter = None if name == "tiny" else server.tenants_file.with_name(name)
        expected = peft_logprobs(tiny_model, adapter, prompt + cold.choices[0].token_ids)[-4:]
        for reply, cached in (cold, 0), (warm, 48):
            assert (reply.model, reply.usage.prompt_tokens_details.cached_tokens) == (name, cached)
            assert reply.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)


def test_adapters_are_listed_and_named_in_every_api(server):
    listed = server.http.get("/v1/models").json()["data"]
    assert [(m["id"], m.get("parent")) for m in listed] == [
        ("tiny", None),
        ("sql", "tiny"),
        ("poems", "tiny"),
    ]
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    bodies = {"chat/completions": chat, "messages": chat}
    for path, body in (bodies | {"responses": {"input": "a", "max_output_tokens": 1}}).items():
        assert (
            server.http.post(f"/v1/{path}", json=body | {"model": "sql"}).json()["model"] == "sql"
        )


def test_a_tenant_with_one_adapter_gets_that_by_default_and_no_other(server):
    client, key = client_of(server, "analyst"), {"authorization": "Bearer sk-analyst"}
    assert [model.id for model in client.models.list()] == ["sql"]
    assert (
        server.http.post("/v1/completions", json={"prompt": "a"}, headers=key).json()["model"]
        == "sql"
    )
    for name in "tiny", "poems":
        with pytest.raises(openai.NotFoundError, match=r"This key has 'sql'\."):
            client.completions.create(model=name, prompt="a")
