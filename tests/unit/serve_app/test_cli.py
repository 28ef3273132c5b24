"""The command's flags, files and errors, and a standalone server from start to stop."""

import os
import re
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest

from replica.errors import SetupError
from replica.settings import Settings
from serve_app import cli
from serve_app.app import fit_to_cluster
from serve_app.config import parse_settings
from tests.support.children import ROOT
from tests.support.serving.servers import (
    WARMROUTE,
    eventually,
    free_port,
    is_alive,
    standalone,
    warmroute_serve,
    worker_of,
)


def refusal(*arguments):
    command = [WARMROUTE, "serve", "--port", str(free_port()), *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    (line,) = (ended.stdout + ended.stderr).splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["m", "--max-modle-len", "5"], "max_modle_len (did you mean max_model_len?)"),
        (["m", "--max-num-seqs", "many"], "max_num_seqs"),
        (["m", "--min_replicas=3", "--max-replicas=2"], "max_replicas must be at least"),
        (["m", "--routing-policy", "random"], "'prefix' or 'round_robin'"),
        (["m", "--port", "99999"], "port"),
        (["./no/such/folder"], "neither a folder nor a hub name"),
        ([], "required: model"),
        (["m", "--model", "n"], "given twice"),
        (["--swap-space", "4", "m", "-pp", "2", "--foo=1"], "settings swap_space, pp, foo"),
        (["m", "--data-parallel-size", "2"], "use min_replicas and max_replicas"),
        (["m", "-dp", "2"], "use min_replicas and max_replicas"),
        (["m", "--standalone", "--max-replicas", "2"], "one replica and one gateway, but max_rep"),
        (["m", "--api-key", "sk-1", "sk-2"], "unrecognized arguments: one may be an API key"),
        (["--enforce-eager", "./no/such/folder"], "neither a folder nor a hub name"),
        (["./no/such/folder", "--standalone"], "neither a folder nor a hub name"),
        (["--config", "no.yaml"], "cannot read no.yaml"),
        (["m", "--standalone", "--extra-models", "{model: n, min_replicas: 0}"], "0 in extra_mod"),
    ],
)
def test_a_bad_setting_is_one_clear_line(arguments, said):
    assert said in refusal(*arguments)


def test_a_port_in_use_is_one_clear_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(tiny_model, "--port", taken.getsockname()[1])


def test_a_config_in_an_unknown_encoding_is_named_by_its_line(tmp_path):
    (config := tmp_path / "serve.yaml").write_text("a: 1\nb: café\n", "cp1252")
    command = [sys.executable, "-m", "serve_app.launcher", "serve", "run", config]
    assert (
        "line 2: this is not UTF-8"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )


def test_a_misspelt_key_in_a_config_is_named():
    with pytest.raises(SetupError, match=r"min_replica \(did you mean min_replicas"):
        parse_settings({"model": "m", "min_replica": 2})


def test_there_are_never_more_replicas_than_gpus(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 8.0, "GPU": 1.0})
    fitted = fit_to_cluster(Settings(model="m", min_replicas=2))
    assert (fitted.device, fitted.min_replicas, fitted.effective_max_replicas) == ("cuda", 1, 1)


SHIPPED = (ROOT / "serve.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (SHIPPED.replace("  port:", "     port:"), "line 4: this is not valid YAML"),
        (
            SHIPPED.replace("min_replicas", "min_replica"),
            "min_replica (did you mean min_replicas?)",
        ),
        (SHIPPED.replace("host:", "hots:"), "unknown key hots (did you mean host?)"),
        (SHIPPED.replace("args:", "arg:"), "unknown key arg (did you mean args?)"),
        (SHIPPED.replace("serve_app:", "other:"), "no application has the import_path"),
        (
            "model: m\nmax-modle-len: 5\nfoo: 1",
            "settings max_modle_len (did you mean max_model_len?), foo",
        ),
        ("model: m\nport: high", "port: Input should be a valid integer"),
        ("model: m\nenable-chunked-prefill: false", "cannot be turned off"),
        ("model: m\napi-key: *sk-secret", "line 2: this is not valid YAML: found undefined alias"),
        ("model: m\napi-key: !!bool sk-secret", "not valid for its YAML type"),
        ("", "must hold settings"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_config_file_is_one_clear_line(tmp_path, text, said):
    (config := tmp_path / "serve.yaml").write_text(text)
    ended = subprocess.run(
        [WARMROUTE, "serve", "--config", config], capture_output=True, text=True, timeout=120
    )
    (line,) = (ended.stdout + ended.stderr).splitlines()
    assert (ended.returncode, said in line) == (1, True), line
    assert "sk-secret" not in line


def test_standalone_refuses_a_serve_config_whose_key_it_would_drop(tmp_path):
    secret = "    runtime_env: {env_vars: {WARMROUTE_API_KEY: a}}\n"
    (config := tmp_path / "serve.yaml").write_text(SHIPPED + secret)
    assert "cannot apply the file's runtime_env" in refusal("--standalone", "--config", config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_config_file_as_vllm_writes_it(tmp_path, monkeypatch, encoding):
    text = "model: m\nport: 9\nmax-num-seqs: 3\nblock_size: 32\ntool-call-parser: hermes\n"
    (config := tmp_path / "vllm.yaml").write_text(text, encoding, newline="\r\n")
    flags = "--max-num-seqs=5", "-tp", "2", "--enable-auto-tool-choice"
    monkeypatch.setattr(sys, "argv", ["warmroute", "serve", "--config", str(config), *flags])
    monkeypatch.setattr("serve_app.cli.serve.run", (served := []).append)
    cli.main()
    expected = Settings(model="m", max_num_seqs=5, block_size=32, tensor_parallel_size=2)
    assert [(options.settings, options.port) for options in served] == [(expected, 9)]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("M NAME a", ("a",)),
        ("NAME a M", ("a",)),
        ("NAME a M NAME b", ("b",)),
        ("NAME=a M", ("a",)),
        ("NAME a -- M", ("a",)),
        ("M NAME a b a", ("a", "b")),
        ("NAME a b M", ("a", "b")),
        ("NAME a b --port 9 M", ("a", "b")),
        ("NAME a b --model M", ("a", "b")),
        ("--enforce-eager M NAME a b", ("a", "b")),
        ("M NAME=", ("M",)),
    ],
)
def test_served_model_names_wherever_the_model_stands(monkeypatch, words, names):
    words = words.replace("NAME", "--served-model-name").split()
    monkeypatch.setattr(sys, "argv", ["warmroute", "serve", *words])
    monkeypatch.setattr("serve_app.cli.serve.run", (served := []).append)
    cli.main()
    assert (served[0].settings.model, served[0].settings.served_model_names) == ("M", names)


@pytest.mark.parametrize(
    ("words", "adapters"),
    [
        ("M LORA a=x b=y", "a=x b=y"),
        ("LORA a=x b=y M", "a=x b=y"),
        ("LORA a=x LORA org/b M", "a=x org/b"),
        ("--enable-lora M --max-lora-rank 64 --max-cpu-loras=9 LORA a=x org/b", "a=x org/b"),
        ("--served-model-name m n LORA a=x M", "a=x"),
        ("LORA a=x org/b --served-model-name m M", "a=x org/b"),
        ("--config FILE LORA a=x org/b", "a=x org/b"),
        ("M LORA a=~/x ~/y", "a=/home/me/x ~/y=/home/me/y"),
    ],
)
def test_adapters_wherever_the_model_stands(monkeypatch, tmp_path, words, adapters):
    (config := tmp_path / "vllm.yaml").write_text("model: M\nenable-lora: true")
    words = words.replace("LORA", "--lora-modules").replace("FILE", str(config)).split()
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setattr(sys, "argv", ["warmroute", "serve", *words])
    monkeypatch.setattr("serve_app.cli.serve.run", (served := []).append)
    cli.main()
    assert (served[0].settings.model, served[0].settings.lora_modules) == (
        "M",
        (*adapters.split(),),
    )


@pytest.mark.parametrize(
    "given",
    [
        "a=/home/me/x b=y",
        ["a=~/x", "b=y"],
        {"a": "~/x", "b": "y"},
        [{"name": "a", "path": "~/x", "base_model_name": "M"}, {"b": "y"}],
        ['{"name": "a", "path": "~/x"}', "b=y"],
    ],
)
def test_adapters_in_a_file(monkeypatch, given):
    monkeypatch.setenv("HOME", "/home/me")
    settings = parse_settings({"model": "M", "lora_modules": given})
    assert settings.lora_modules == ("a=/home/me/x", "b=y")


def test_served_model_names_in_a_file():
    assert parse_settings({"model": "M", "served_model_name": ["a", "b"]}).served_model_names[1:]
    with pytest.raises(SetupError, match="served_model_name"):
        parse_settings({"model": "M", "served_model_name": ["a", ""]})


def test_version():
    assert subprocess.check_output([WARMROUTE, "--version"], text=True).split() == [
        "warmroute",
        version("warmroute"),
    ]


def test_the_launcher_keeps_the_users_files_in_reach(tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("mine")
    command = [sys.executable, "-m", "serve_app.launcher", "sh", "-c", "cat ~/.aws/config ~/ray_b*"]
    env = {"HOME": str(tmp_path), "PATH": os.defpath}
    assert subprocess.check_output(command, env=env, cwd=ROOT) == b"minemax_workers: 0\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == [".aws", ".cache", ".ray"]


def test_a_standalone_engine_that_cannot_start_ends_the_command_with_the_reason(tiny_model):
    with warmroute_serve(tiny_model, "--standalone", "--kv-cache-tokens", 10**13) as server:
        assert server.process.wait(240) == 1
        assert "Traceback" not in (printed := server.log.read_text())
        assert "kv_cache_tokens = 10000000000000 needs" in printed.splitlines()[-1]


def test_standalone_from_start_to_sigterm_with_no_ray(tiny_model, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('it imported Ray')")
    (config := tmp_path / "vllm.yaml").write_text(
        "api-key: old\nmetrics-key: old\nkv-cache-tokens: 2048"
    )
    flags = "--config", config, "--api-key", "new", "--no-enable-prefix-caching"
    flags += "--shutdown-timeout-s=0.5", "--metrics-key=scraper"
    flags += "--enable-auto-tool-choice", "--reasoning-parser", "qwen3"
    path = f"{tmp_path}:{ROOT}"
    with standalone("--model", tiny_model, *flags, key="new", PYTHONPATH=path) as server:
        note, *lines = server.log.read_text().splitlines()
        assert note.startswith("Not needed: --enable-auto-tool-choice, --reasoning-parser.")
        assert lines[0] == "Loading the model..."
        for said in f"{server.url}/v1", str(tiny_model), "2,048 tokens", "generic", "/dashboard":
            assert any(said in line for line in lines)
        for path in "/v1/completions", "/v1/completions", "/v1/cache/explain":
            reply = server.http.post(path, json={"prompt": [5] * 100, "max_tokens": 1})
            assert reply.json()["cache"] == {"reason": "disabled"}
        command = psutil.Process(server.process.pid).cmdline()
        assert not {"new", "--metrics-key=scraper"} & {*command}
        for key, status in ("scraper", 200), ("old", 401):
            assert (
                server.http.get(
                    "/metrics", headers={"x-api-key": key, "authorization": ""}
                ).status_code
                == status
            )
        worker, started = worker_of(server.replicas()[0]), server.processes()
        if sys.platform == "linux":
            assert "libtorch" not in str(psutil.Process(server.process.pid).memory_maps())
        worker.suspend()  # so that the answer outlasts the drain
        with server.http.stream(
            "POST", "/v1/completions", json={"prompt": "a", "stream": True}
        ) as cut:
            os.killpg(server.process.pid, signal.SIGTERM)
            assert b'"code":"server_stopping"' in cut.read()
        assert server.process.wait(60) == 0
        eventually(lambda: not any(map(is_alive, started)))
        assert not re.search("Traceback|has failed", server.log.read_text())


@pytest.mark.parametrize(
    "given",
    [
        ["https://a.example", "http://[::1]:5173"],
        ["HTTPS://A.example:443/", "http://[::1]:5173/"],
        "https://a.example, http://[::1]:5173",
        ['["https://a.example", "http://[::1]:5173"]'],  # as vLLM's flag takes them
    ],
)
def test_origins_as_people_write_them(given):
    settings = parse_settings({"model": "m", "allowed_origins": given})
    assert settings.allowed_origins == ("https://a.example", "http://[::1]:5173")


@pytest.mark.parametrize("given", ["a.example", "https://a.example/chat", "https://*.example", 5])
def test_what_no_browser_would_send_as_an_origin_is_refused(given):
    with pytest.raises(SetupError, match="allowed_origins must be"):
        parse_settings({"model": "m", "allowed_origins": [given]})
