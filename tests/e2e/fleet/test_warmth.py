"""The real model's hot prefixes, as the fleet grows and shrinks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import REAL_MODEL
from tests.support.serving.servers import eventually

pytestmark = pytest.mark.slow

TENANTS = [
    f"You work for company {n}. " + f"Rule {n}: be brief and be kind. " * 45 for n in range(6)
]
ARGS = {"model": REAL_MODEL, "served_model_name": "real", "device": "cpu", "cpu_threads": 1}
ARGS |= {"max_replicas": 2, "max_gateways": 1, "kv_cache_tokens": 8192}
# In turn, so that a request shows what its replica holds, and not what it can fetch.
ARGS |= {"routing_policy": "round_robin", "warm_prompts": TENANTS[:1], "host_cache_gb": 0.05}


def resize(cluster, replicas, **args):
    engine = {"name": "Engine", "num_replicas": replicas, "autoscaling_config": None}
    application = {"name": "warmroute", "import_path": "serve_app:build_app", "args": ARGS | args}
    cluster.put({"applications": [application | {"deployments": [engine]}]})

    def settled():
        listed = cluster.application()["deployments"].get("Engine", {}).get("replicas", [])
        return [replica["state"] for replica in listed] == ["RUNNING"] * replicas

    eventually(
        lambda: cluster.server.http.get("/fleet").json()["model"] == "real" if up(cluster) else 0,
        240,
    )
    eventually(settled, 240)
    cluster.server.wait_for_replicas(replicas)


def up(cluster):
    return cluster.application()["status"] == "RUNNING"


def ask(server, system):
    """Return the replica, and the share of the prompt that it reused."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello!"}]
    create = server.client.chat.completions.with_raw_response.create
    reply = create(model="real", messages=messages, max_tokens=2)
    usage = reply.parse().usage
    share = usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens
    return reply.headers["x-warmroute-replica"], share


@pytest.mark.long
def test_hot_tenants_stay_warm_through_a_scale_up_and_a_scale_down(cluster, server):
    resize(cluster, 1)
    first, pinned = ask(server, TENANTS[0])
    assert pinned >= 0.9
    for system in 2 * TENANTS[1:3]:
        ask(server, system)

    resize(cluster, 2)
    answers = [ask(server, system) for system in TENANTS[:3] for _ in range(2)]
    shares = [share for replica, share in answers if replica != first]
    print(f"reused at the new replica: {shares}")
    assert len(shares) == 3
    assert min(shares) >= 0.9

    # Only the new replica, which Serve will remove, gets to know the other tenants.
    for system in 2 * TENANTS[3:]:
        while ask(server, TENANTS[0])[0] != first:
            pass
        assert ask(server, system)[0] != first
    resize(cluster, 1)
    answers = [ask(server, system) for system in TENANTS[3:]]
    print(f"reused at the survivor: {answers}")
    assert all(replica == first and share >= 0.9 for replica, share in answers)
    assert server.metric("brought_blocks_total", source="peer") >= 3 * 25


def test_a_burst_spills_to_a_replica_that_copies_the_prefix_in_several_pieces(cluster, server):
    resize(cluster, 2, routing_policy="prefix", warm_prompts=[], handover_timeout_s=0)
    system = "Rule 1: be brief and be kind. " * 160  # 37 MB of KV
    home, _ = ask(server, system)
    eventually(lambda: max(replica["blocks"]["cached"] for replica in server.replicas()) > 90)
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(lambda n: ask(server, system + f"Case {n}. " * 20), range(24)))
    away = [share for replica, share in answers if replica != home]
    assert min(away) > 0.9
    assert server.metric("brought_blocks_total", source="peer") >= 90
