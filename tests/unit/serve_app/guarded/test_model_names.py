"""A server with two names, and its model list as each client reads it."""

import anthropic
import openai
import pytest

from tests.unit.serve_app.guarded.conftest import KEY

NAMES = ["tiny", "org/alias"]


def test_every_name_is_accepted_and_replies_have_the_first(server):
    for name in NAMES:
        assert server.client.models.retrieve(name).id == name
        reply = server.client.responses.create(model=name, input="a", max_output_tokens=1)
        assert reply.model == "tiny"
    with pytest.raises(openai.NotFoundError, match="'tiny', 'org/alias'"):
        server.client.completions.create(model="other", prompt="a")


def test_the_list_has_what_both_vendors_clients_require(server):
    assert [model.id for model in server.client.models.list()] == NAMES
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY, _strict_response_validation=True)
    assert [model.id for model in client.models.list()] == NAMES
    assert client.models.retrieve("org/alias").max_input_tokens == 1024


def test_only_codex_gets_its_catalog(server):
    assert "models" not in server.http.get("/v1/models").json()
    models = server.http.get("/v1/models?client_version=1.0.0").json()["models"]
    assert [(m["slug"], m["context_window"]) for m in models] == [(name, 1024) for name in NAMES]
