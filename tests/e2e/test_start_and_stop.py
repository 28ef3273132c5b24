"""`warmroute serve` and `make serve` on Ray, from the first keystroke to Ctrl-C."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import yaml

from tests.support.children import ROOT
from tests.support.models import BOS, edit_json
from tests.support.serving.servers import (
    eventually,
    free_port,
    is_alive,
    running,
    warmroute_serve,
    worker_of,
)

pytestmark = pytest.mark.slow


def make_serve(folder, port, args, **application):
    """The project's Makefile, in a folder with a serve.yaml of its own."""
    application |= {"name": "mine", "import_path": "serve_app:build_app", "args": args}
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    (folder / "serve.yaml").write_text(yaml.safe_dump(config), "utf-16", newline="\r\n")
    places = f"BIN={os.path.dirname(sys.executable)}", "INSTALLED=serve.yaml"
    command = ["make", "-s", "-f", ROOT / "Makefile", "-o", "serve.yaml", *places, "serve"]
    return running(command, port, key=args.get("api_key", "none"), cwd=folder)


@contextmanager
def held_stream(server):
    """An answer that has started, and its worker, which is suspended."""
    workers = {replica["id"]: worker_of(replica) for replica in server.replicas()}
    awake = [worker for worker in workers.values() if worker.status() != psutil.STATUS_STOPPED]
    for worker in awake:
        worker.suspend()
    with server.http.stream(
        "POST", "/v1/completions", json={"prompt": "a", "stream": True}
    ) as reply:
        held = workers[reply.headers["x-warmroute-replica"]]
        for worker in set(awake) - {held}:
            worker.resume()
        yield reply, held


def test_make_serve_deploys_the_whole_file_quietly_and_stops_on_sigterm(tiny_model, tmp_path):
    args = {"model": str(tiny_model), "api_key": "sk-51c0d7e2", "max_replicas": 2}
    args |= {"routing_policy": "round_robin", "shutdown_timeout_s": 4}
    override = {"name": "Engine", "num_replicas": 2, "autoscaling_config": None}
    with make_serve(tmp_path, free_port(), args, deployments=[override]) as server:
        server.wait_until_ready()
        server.wait_for_replicas(2)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert server.http.get("/fleet", headers={"authorization": ""}).status_code == 401
        assert args["api_key"] not in server.all_logs()
        started = server.processes()
        with held_stream(server) as (short, worker), held_stream(server) as (long, other):
            server.process.terminate()
            eventually(lambda: server.http.get("/health").status_code == 503)
            assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
            worker.resume()
            assert short.read().endswith(b"data: [DONE]\n\n")
            assert worker != other
            assert b'"code":"server_stopping"' in long.read()
        server.process.wait(60)
        assert not any(map(is_alive, started))
        printed = server.log.read_text()
    assert re.search(r"(?s)^Starting Ray.*Loading the model.*Ready at .*Stopping", printed)
    assert len(printed.splitlines()) < 26
    assert not re.search("Warning|INFO|SIGTERM|Traceback|\\.cc:", printed)


def test_make_serve_leaves_a_runtime_env_to_serve(tiny_model, tmp_path):
    runtime_env = {"env_vars": {"WARMROUTE_API_KEY": "none"}}  # the key that `server` sends
    args = {"model": str(tiny_model), "shutdown_timeout_s": 600, "step_timeout_s": 600}
    with make_serve(tmp_path, free_port(), args, runtime_env=runtime_env) as server:
        eventually(lambda: "Ready on 127.0.0.1" in server.log.read_text(), 240)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert server.http.get("/fleet", headers={"authorization": ""}).status_code == 401
        with held_stream(server):  # a second signal does not wait for it
            (command,) = psutil.Process(server.process.pid).children()  # make passes on only one
            command.terminate()
            eventually(lambda: "Another signal" in server.log.read_text())
            command.terminate()
            assert server.process.wait(60) == 0


def test_sigterm_while_ray_starts_leaves_no_trace_and_no_process(tiny_model):
    with warmroute_serve(tiny_model) as server:
        eventually(lambda: any(p.name() == "raylet" for p in server.processes()), 120)
        started = server.processes()
        server.process.terminate()
        server.process.wait(60)
        assert not any(map(is_alive, started))
        assert server.log.read_text().splitlines() == ["Starting Ray...", "Stopping..."]


def test_a_replica_that_cannot_start_ends_the_command_with_the_reason(tiny_model):
    with warmroute_serve(tiny_model, "--kv-cache-tokens", 10**13) as server:
        assert server.process.wait(240) == 1
        assert "kv_cache_tokens = 10000000000000 needs" in server.log.read_text().splitlines()[-1]


def test_from_start_to_a_signal_to_its_whole_group(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(model / "generation_config.json", max_new_tokens=5)
    flags = "--min-replicas=2", "--routing-policy=round_robin", "--no-enable-prefix-caching"
    with warmroute_serve(model, "--served-model-name", "it's tiny", *flags) as server:
        server.wait_for_replicas(2)
        server.wait_until_ready()
        printed = server.log.read_text()
        assert len(printed.splitlines()) < 20
        suggested = re.search(r"curl .*\\\n.*", printed)[0]
        reply = json.loads(subprocess.check_output(suggested, shell=True))
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("it's tiny", 5)

        body = {"messages": [{"role": "user", "content": "the cat " * 20}]}
        assert server.http.post("/tokenize", json=body).json()["tokens"].count(BOS) == 1
        replies = [server.http.post("/v1/chat/completions", json=body) for _ in range(4)]
        names = [reply.headers["x-warmroute-replica"] for reply in replies]
        assert names[:2] == names[2:] != names[1::-1]
        assert replies[3].json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}

        started = server.processes()
        with held_stream(server) as (reply, worker):
            os.killpg(server.process.pid, signal.SIGTERM)  # as `timeout` sends it
            worker.terminate()  # systemd also signals those in other groups
            eventually(lambda: server.http.get("/health").status_code == 503)
            worker.resume()
            assert reply.read().endswith(b"data: [DONE]\n\n")
        assert (server.process.wait(60), any(map(is_alive, started))) == (0, False)
        assert "Traceback" not in server.log.read_text()


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.skipif(not shutil.which("strace") and not os.environ.get("CI"), reason="needs strace")
def test_its_cluster_keeps_to_this_machine(tiny_model, tmp_path):
    trace = tmp_path / "trace"
    strace = "strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", trace
    with warmroute_serve(tiny_model, "--kv-store", tmp_path / "kv", wrapper=strace) as server:
        server.wait_until_ready()
        assert server.http.post("/v1/completions", json={"prompt": [5] * 100}).status_code == 200
        for process in server.processes():
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            exposed = [c for c in listening if not is_loopback(c.laddr.ip)]
            # Serve gives each replica one gRPC port on all interfaces, which Ray's token guards.
            assert len(exposed) <= process.name().startswith("ray::ServeRepl")
        (raylet,) = (process for process in server.processes() if process.name() == "raylet")
        assert raylet.environ().get("RAY_AUTH_MODE", "token") == "token"
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert addresses
    assert [*tmp_path.rglob("0-6-*.kv")]  # Ctrl-C has saved the prompt
    assert {address for address in addresses if not is_loopback(address)} == set()
