"""One standalone server with a main model, one whose weights come late, and two that are broken."""

import subprocess

import pytest
import yaml

from serve_app.http.auth import key_digest
from tests.support.engines import prompt_of
from tests.support.serving import extra_models as models
from tests.support.serving.servers import WARMROUTE, eventually, standalone


def test_models_start_fail_and_recover_each_by_itself(tiny_model, tmp_path):
    other = models.other_model(tmp_path / "other")
    late = models.without_weights(other, tmp_path / "late")
    garbled = models.with_broken_tokenizer(other, tmp_path / "garbled")
    extra = [
        {"model": str(late), "served-model-name": "late"},
        {"model": str(garbled), "served_model_name": "garbled"},
        {"model": "./no/such/folder", "served_model_name": "absent", "lora_modules": "lost=x"},
    ]
    (config := tmp_path / "serve.yaml").write_text(yaml.safe_dump({"extra-models": extra}))
    flags = "--served-model-name", "main", "--config", config
    with standalone(tiny_model, *flags) as server:
        ready = server.log.read_text()
        assert (ready.count("Extra model"), ready.count("Cannot start")) == (3, 3)
        models.check_refusal(server, "late", "model.safetensors")
        models.add_weights(other, late)
        models.check_refusal(server, "garbled", "tokenizer")
        models.check_refusal(server, "absent", "neither a folder")
        assert models.ask(server, "lost").status_code == 503
        assert [models.check_answer(server, "main", tiny_model) for _ in "12"] == [0, 32]

        eventually(lambda: models.ask(server, "late").is_success, 120)
        assert models.check_answer(server, "late", other) == 32
        assert server.metric("model_failing") == 2
        status = subprocess.check_output([WARMROUTE, "status", "--url", server.url], text=True)
        for said in "main: 1 replica", "late: 1 replica", "absent: cannot start: the model":
            assert said in status
        assert (server.interrupt(), server.process.returncode) == ([], 0)
        log = server.log.read_text()
        assert (log.count("model event=cannot_start"), "Traceback" in log) == (3, False)


@pytest.mark.slow
def test_a_stop_saves_every_models_cache_to_one_store(tiny_model, tmp_path):
    other, store = models.other_model(tmp_path / "other"), tmp_path / "store"
    (tenants := tmp_path / "tenants.yaml").write_text(
        f"- {{name: a, key_sha256: '{key_digest('key').hex()}'}}"
    )
    entry = f"{{model: {other}, served_model_name: other, kv_store: {store}}}"
    flags = "--kv-store", store, "--extra-models", entry, "--tenants-file", tenants
    for expected in 0, 640:
        with standalone(tiny_model, *flags, key="key") as server:
            assert "Try, with a tenant's key" in server.log.read_text()
            for name in str(tiny_model), "other":
                body = {"model": name, "prompt": prompt_of(650), "max_tokens": 1}
                usage = server.http.post("/v1/completions", json=body).json()["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] == expected
