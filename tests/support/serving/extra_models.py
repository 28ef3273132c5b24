"""Tiny models to serve beside `tiny_model`, good and broken, and ways to ask after them."""

import shutil

from tests.support.engines import prompt_of
from tests.support.models import reference_logits, save_model, save_tokenizer


def other_model(folder):
    """Its answers differ from `tiny_model`'s."""
    return save_tokenizer(save_model(folder, hidden_size=32))


def without_weights(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def add_weights(model, folder):
    shutil.copy(model / "model.safetensors", folder / "part").rename(folder / "model.safetensors")


def with_broken_tokenizer(model, folder):
    (shutil.copytree(model, folder) / "tokenizer.json").write_text("{}")
    return folder


def extra_models(server):
    fleet = server.http.get("/fleet").raise_for_status().json()
    return {own["model"]: own for own in fleet.get("extra_models", ())}


def ask(server, name, **options):
    body = {"model": name, "prompt": prompt_of(40), "max_tokens": 1, "temperature": 0}
    return server.http.post("/v1/completions", json=body | {"logprobs": 0}, **options)


def check_answer(server, name, folder):
    """Against transformers. Return the number of cached tokens."""
    reply = ask(server, name).raise_for_status().json()
    expected = reference_logits(folder, prompt_of(40))[-1].log_softmax(-1).max().item()
    (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert (reply["model"], abs(logprob - expected) < 0.03) == (name, True)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def check_refusal(server, name, reason):
    """A client is not told the reason, and the operator is."""
    reply = ask(server, name)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_unavailable")
    assert "/" not in reply.text.replace(name, "")
    assert reason not in reply.text
    assert reason in extra_models(server)[name]["error"]
    assert server.metric("model_failing", model=name) == 1
