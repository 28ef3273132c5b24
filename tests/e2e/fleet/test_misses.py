"""Reasons for misses that take a fleet, or settings of their own."""

import time
from contextlib import suppress

import psutil
import pytest

from tests.support.engines import prompt_of
from tests.support.serving.browser import live_page, poll_until
from tests.support.serving.servers import eventually, worker_of
from tests.support.serving.traffic import NAN_TOKEN

pytestmark = pytest.mark.slow


def body(length, seed):
    return {"prompt": [t % NAN_TOKEN for t in prompt_of(length, seed)], "max_tokens": 1}


def deploy(cluster, replicas, **settings):
    """With one gateway: another would learn of a busy replica only from its next report."""
    cluster.deploy(**settings, min_replicas=replicas, max_gateways=1)
    eventually(lambda: cluster.application()["status"] != "RUNNING")
    cluster.wait_until_running()
    cluster.server.wait_for_replicas(replicas)
    eventually(lambda: len(cluster.actors("Gateway")) == 1, 90)


@pytest.fixture(scope="module", autouse=True)
def fleet(cluster, settings):
    tiers = {"kv_cache_tokens": 8192, "host_cache_gb": 0.05, "enable_peer_copies": False}
    deploy(cluster, 2, **settings, **tiers, queue_timeout_s=60, eviction_policy="lru")


def test_routed_for_load_and_the_host_tier(server):
    def explain(asked):
        return server.http.post("/v1/cache/explain", json=asked).json()

    tenant, busy = body(200, 1), body(200, 1)
    holder = server.http.post("/v1/completions", json=tenant).headers["x-warmroute-replica"]
    worker = worker_of(next(replica for replica in server.replicas() if replica["id"] == holder))
    worker.suspend()  # so that its queue stays
    busy |= {"n": 100, "max_tokens": 20, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=busy) as waiting:
        try:
            assert waiting.headers["x-warmroute-replica"] == holder
            foretold = explain(tenant)
            reply = server.http.post("/v1/completions", json=tenant)
        finally:
            worker.resume()
    assert reply.json()["cache"] == foretold["cache"] == {"reason": "routed_for_load"}
    assert reply.headers["x-warmroute-replica"] == foretold["replica"] != holder
    assert (foretold["decision"], foretold["replicas"][1]["cached_tokens"]) == ("load", 192)

    server.http.post("/v1/completions", json=(old := body(500, 2)))
    for seed in range(3, 11):
        server.http.post("/v1/completions", json=body(4000, seed))
    time.sleep(0.6)
    assert (explain(old)["tier"], explain(old)["cached_tokens"]) == ("host", 496)


def test_answers_outlive_a_hung_aggregator_and_the_page_says_it_is_not_live(server, tool):
    aggregator = max(filter(is_aggregator, server.processes()), key=psutil.Process.create_time)
    asked = body(200, 20)

    def reason(asked):
        reply = server.http.post("/v1/completions", json=asked).raise_for_status()
        return reply.json()["cache"]["reason"]

    with live_page(tool("chromium"), server.url) as page:
        assert page.locator("#replicas .bar").count() == 2
        aggregator.suspend()
        try:
            assert [reason(asked), reason(asked)] == ["new", "hit"]
            explained = server.http.post("/v1/cache/explain", json=asked)
            assert explained.json()["cache"] == {"reason": "hit"}
            poll_until(page, lambda: "Not live" in page.inner_text("#live"))
        finally:
            aggregator.resume()
        poll_until(page, lambda: page.inner_text("#live") == "Live")
    asked = body(200, 21)
    assert reason(asked) == "new"
    asked["prompt"].insert(20, 5)
    assert reason(asked) == "diverged"


def is_aggregator(process):
    with suppress(psutil.Error):
        return "".join(process.cmdline()).startswith("ray::ModelAggregators")
