"""`warmroute serve`, from the first keystroke to Ctrl-C."""

import ipaddress
import json
import os
import re
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from replica.errors import SetupError
from replica.settings import Settings
from serve_app.app import fit_to_cluster
from serve_app.config import parse_settings
from tests.support.models import BOS, edit_json
from tests.support.serving.servers import WARMROUTE, eventually, free_port, warmroute_serve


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


@pytest.mark.slow
def test_a_replica_that_cannot_start_ends_the_command_with_the_reason(tiny_model):
    with warmroute_serve(tiny_model, "--kv-cache-tokens", 10**13) as server:
        assert server.process.wait(240) == 1
        assert "kv_cache_tokens = 10000000000000 needs" in server.log.read_text().splitlines()[-1]


def test_from_start_to_ctrl_c(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(model / "generation_config.json", max_new_tokens=5)
    flags = "--min-replicas=2", "--routing-policy=round_robin", "--no-enable-prefix-caching"
    with warmroute_serve(model, "--served-model-name", "it's tiny", *flags) as server:
        server.wait_for_replicas(2)
        eventually(lambda: "Ctrl-C" in server.log.read_text())
        printed = server.log.read_text()
        assert len(printed.splitlines()) < 10
        suggested = re.search(r"curl .*\\\n.*", printed)[0]
        reply = json.loads(subprocess.check_output(suggested, shell=True))
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("it's tiny", 5)

        body = {"messages": [{"role": "user", "content": "the cat " * 20}]}
        assert server.http.post("/tokenize", json=body).json()["tokens"].count(BOS) == 1
        replies = [server.http.post("/v1/chat/completions", json=body) for _ in range(4)]
        names = [reply.headers["x-warmroute-replica"] for reply in replies]
        assert names[:2] == names[2:] != names[1::-1]
        assert replies[3].json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}

        assert server.interrupt() == []
        assert server.process.returncode == 0
        assert "Traceback" not in server.log.read_text()


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not shutil.which("strace") and not os.environ.get("CI"), reason="needs strace")
@pytest.mark.slow
def test_its_cluster_keeps_to_this_machine(tiny_model, tmp_path):
    trace = tmp_path / "trace"
    strace = "strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", trace
    with warmroute_serve(tiny_model, wrapper=strace) as server:
        server.wait_for_replicas(1)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        for process in server.processes():
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            exposed = [c for c in listening if not is_loopback(c.laddr.ip)]
            # Serve gives each replica one gRPC port on all interfaces, which Ray's token guards.
            assert len(exposed) <= process.name().startswith("ray::ServeRepl")
        (raylet,) = (process for process in server.processes() if process.name() == "raylet")
        assert raylet.environ().get("RAY_AUTH_MODE", "token") == "token"
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert addresses
    assert {address for address in addresses if not is_loopback(address)} == set()
