"""Metrics, the log, and `warmroute status`."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.cli.status import table
from tests.support.engines import prompt_of
from tests.support.serving.servers import WARMROUTE, eventually, free_port
from tests.unit.serve_app.guarded.conftest import KEY


def complete(server, prompt, max_tokens, **more):
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body, **more).raise_for_status()


def test_metrics_count_what_the_replies_say(server):
    expected = {
        "prompt_tokens_total": 200,
        "cached_tokens_total": 96,
        "generated_tokens_total": 14,
        "queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_time_seconds_count": 12,
        "routing_decisions_total": 2,
        "requests_total": 2,
    }
    before = {name: server.metric(name) for name in expected}
    for _ in range(2):
        complete(server, prompt_of(100, 77), 7)
    eventually(lambda: server.metric("requests_total") == before["requests_total"] + 2)
    assert {name: server.metric(name) - before[name] for name in expected} == expected
    assert server.metric("kv_blocks") == 2048 / 16


def test_a_full_cache_shows_as_evictions_and_preemptions(server):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: complete(server, prompt_of(100, seed), 900), range(4)))
    eventually(lambda: server.metric("evictions_total") and server.metric("preemptions_total"))
    for phase in "forward", "logits", "sample":
        assert server.metric("step_seconds_total", phase=phase) > 0


def test_promtool_accepts_the_metrics(server, tool):
    text = server.http.get("/metrics").raise_for_status().content
    checked = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=text, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


def line_of(server, request_id):
    (line,) = eventually(lambda: re.findall(f".*{request_id}.*", server.log.read_text()))
    return line


def test_each_request_is_one_log_line_with_the_id_of_its_reply(server):
    reply = complete(server, prompt_of(20), 3)
    line = line_of(server, reply.headers["x-request-id"])
    assert "route=/v1/completions status=200" in line
    assert f"replica={reply.headers['x-warmroute-replica']}" in line
    assert "prompt_tokens=20" in line

    refused = server.http.post("/v1/completions", json={})
    assert "status=400" in line_of(server, refused.headers["x-request-id"])

    body = {"prompt": "a", "n": 128, "max_tokens": 900, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as left:
        pass
    assert "status=499" in line_of(server, left.headers["x-request-id"])
    server.wait_until_idle()


def test_a_clients_own_id_stays_text_in_the_log(server):
    complete(server, [5], 1, headers={"x-request-id": "mine status=500"})
    assert 'request id="mine status=500" route=' in line_of(server, "mine")


def status(*arguments):
    return subprocess.run([WARMROUTE, "status", *arguments], capture_output=True, text=True)


def test_status_prints_the_fleet_as_a_table(server):
    (replica,) = server.replicas()
    *_, headings, row = status("--url", server.url, "--api-key", KEY).stdout.splitlines()
    assert headings.split()[:3] == ["REPLICA", "PID", "RUNNING"]
    assert row.split()[:3] == [replica["id"], str(replica["pid"]), "0"]
    assert re.search(r"CPU, (\w*bf\w+, )?1 thread$", row)


@pytest.mark.parametrize(
    ("minimum", "maximum", "said"),
    [(1, 1, "1 replica,"), (2, 2, "1 replica (2 wanted),"), (0, 3, "(scales from 0 to 3),")],
)
def test_status_gives_a_range_only_if_there_is_one(server, minimum, maximum, said):
    fleet = server.http.get("/fleet").json() | {"min_replicas": minimum, "max_replicas": maximum}
    assert said in table(fleet)


def test_status_prints_json_on_request(server):
    fleet = json.loads(status("--url", server.url, "--api-key", KEY, "--json").stdout)
    assert (fleet["model"], fleet["replicas"][0]["id"]) == ("tiny", server.replicas()[0]["id"])


def test_status_says_in_one_line_why_it_cannot(server):
    for url, said in (server.url, "wants its API key"), (f"127.0.0.1:{free_port()}", "no fleet"):
        failed = status("--url", url)
        assert (failed.returncode, len(failed.stderr.splitlines())) == (1, 1)
        assert said in failed.stderr
