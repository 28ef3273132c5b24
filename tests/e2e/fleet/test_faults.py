"""Two gateways and two replicas, with things going wrong under load."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import httpx
import openai
import psutil
import pytest

from tests.support.engines import prompt_of
from tests.support.serving.servers import eventually, is_alive, worker_of, workers_of
from tests.support.serving.traffic import CASES, NAN_TOKEN, ask, traffic

pytestmark = pytest.mark.slow

FLEET = {"min_replicas": 2, "max_gateways": 2, "scale_down_delay_s": 3600}
FLEET |= {"max_queued_requests": 1000}
CROWD = 280  # more open requests than one gateway is meant for


@pytest.fixture(scope="module")
def expected(cluster, server, settings):
    cluster.deploy(**settings | FLEET)
    cluster.wait_until_running()
    server.wait_for_replicas(2)
    return [ask(server.client, case) for case in CASES]


@pytest.fixture(scope="module")
def tool_turn(server, expected):
    """A conversation with a call that the first gateway generated, and that call's tokens."""
    text = {"type": "string", "pattern": "^[a-z]{90}$"}
    schema = {"type": "object", "properties": {"a": text}, "required": ["a"]}
    body = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
    body["messages"] = [{"role": "user", "content": "Go."}]
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "return_token_ids": True}
    forced["logit_bias"] = {NAN_TOKEN: -100}
    (choice,) = server.http.post("/v1/chat/completions", json=body | forced).json()["choices"]
    body["messages"] += choice["message"], {"role": "tool", "content": "Done."}
    return body, choice["token_ids"]


@pytest.fixture(scope="module")
def crowd(cluster, server, tool_turn):
    """A crowd brings the second gateway, and each of its clients then asks again.

    Returns their replies, and the count of generated tokens beforehand.
    """
    body = {"prompt": [5], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    body |= {"logit_bias": {NAN_TOKEN: -100}}
    assert len(cluster.actors("Gateway")) == 1
    counted, workers = server.metric("generated_tokens_total"), [*map(worker_of, server.replicas())]

    def add_gateway():
        try:
            eventually(lambda: len(cluster.actors("Gateway")) == 2, 120)
        finally:
            for worker in workers:
                worker.resume()

    async def ask_twice(session):
        replies = []
        for _ in range(2):
            async with session.post("/v1/completions", json=body) as reply:
                text = (await reply.json())["choices"][0]["text"]
                replies.append((reply.headers["x-warmroute-gateway"], text))
        return replies

    async def main():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as s:
            clients = (ask_twice(s) for _ in range(CROWD))
            return (await asyncio.gather(asyncio.to_thread(add_gateway), *clients))[1:]

    for worker in workers:
        worker.suspend()  # so that the requests stay open, and the cores are free for a start-up
    return asyncio.run(main()), counted


@pytest.fixture(autouse=True)
def whole_and_idle(cluster, server, crowd):
    yield
    eventually(lambda: len(cluster.actors("Engine")) == len(cluster.actors("Gateway")) == 2, 120)
    eventually(lambda: [psutil.pid_exists(r["pid"]) for r in server.replicas()] == [True] * 2, 120)
    server.wait_until_idle()


def busiest(server):
    eventually(lambda: max(replica["running"] for replica in server.replicas()) >= 4)
    return max(server.replicas(), key=lambda replica: replica["running"])


def test_a_second_gateway_is_added_under_load_and_takes_its_share(server, crowd):
    replies, counted = crowd
    first, second = (Counter(gateway for gateway, _ in wave) for wave in zip(*replies, strict=True))
    print(f"requests by gateway: {dict(first)}, and then {dict(second)}")
    (old,) = first
    (new,) = second.keys() - {old}
    assert second[new] >= CROWD / 3
    assert len({text for pair in replies for _, text in pair}) == 1
    eventually(lambda: server.metric("generated_tokens_total") == counted + 2 * CROWD * 8)
    assert server.metric("resumed_streams_total") == 0


def test_either_gateway_replays_a_call_from_before_the_second_was_added(server, tool_turn):
    body, tokens = tool_turn
    (call,) = body["messages"][1]["tool_calls"]

    def has_the_answer(reply):
        return f"{tokens[:-1]}"[1:-1] in str(reply.json()["tokens"])

    replies = [server.http.post("/tokenize", json=body) for _ in range(30)]
    assert len({reply.headers["x-warmroute-gateway"] for reply in replies}) == 2
    assert all(map(has_the_answer, replies))
    # A random model spells some letters as bytes, which the tokenizer never does.
    call["id"] = "another"
    assert not has_the_answer(server.http.post("/tokenize", json=body))


def test_two_gateways_send_a_tenant_to_one_replica_and_merge_their_counts(server):
    time.sleep(2)  # for both gateways to report what they have counted so far
    before, routes = server.metric("generated_tokens_total"), {}
    for tenant in range(100, 104):
        body = {"prompt": [t % NAN_TOKEN for t in prompt_of(500, tenant)], "max_tokens": 1}
        # Serve's proxy picks a gateway at random.
        replies = [server.http.post("/v1/completions", json=body).headers]
        time.sleep(1)  # for the replica's report to reach the other gateway
        replies += [server.http.post("/v1/completions", json=body).headers for _ in range(19)]
        routes[tenant] = {(h["x-warmroute-gateway"], h["x-warmroute-replica"]) for h in replies}
    for pairs in routes.values():
        assert len(pairs) == 2
        assert len({replica for _, replica in pairs}) == 1
    eventually(lambda: server.metric("generated_tokens_total") == before + 80)
    assert {server.metric("generated_tokens_total") for _ in range(10)} == {before + 80}
    assert server.metric("gateways") == 2


def test_a_gateway_knows_the_prompts_that_came_through_another(server):
    gateways = set()
    for tenant in range(200, 216):
        prompt = [t % NAN_TOKEN for t in prompt_of(400, tenant)]
        bodies = ({"prompt": [*prompt[:200], n, *prompt[200:]], "max_tokens": 1} for n in (5, 6))
        first, second = (server.http.post("/v1/completions", json=body) for body in bodies)
        if first.headers["x-warmroute-replica"] == second.headers["x-warmroute-replica"]:
            assert second.json()["cache"]["block"] == 12
            gateways.add(len({reply.headers["x-warmroute-gateway"] for reply in (first, second)}))
    assert 2 in gateways


def test_answers_move_on_from_a_replica_that_falls_silent(server, expected):
    """As when its machine loses power: no connection is closed.

    It comes before the tests that replace replicas, since Ray may never kill one that freezes in
    its first 15 s (docs/operating.md).
    """
    replica = None
    try:
        with traffic(server.client, expected):
            replica = psutil.Process(busiest(server)["pid"])
            replica.suspend()
        assert is_alive(replica)  # the gateways have given it up before Serve has
        eventually(lambda: not is_alive(replica), 90)
    finally:
        if replica and is_alive(replica):
            replica.kill()


@pytest.mark.parametrize("fault", ["replica dies", "worker dies"])
def test_every_answer_survives(server, expected, fault):
    before = server.metric("resumed_streams_total")
    with traffic(server.client, expected):
        victim = busiest(server)
        replica, worker = psutil.Process(victim["pid"]), worker_of(victim)
        worker.suspend()  # so that answers are surely under way there
        eventually(lambda: any(r["running"] for r in server.replicas() if r["id"] == victim["id"]))
        (replica if fault == "replica dies" else worker).kill()
        if fault == "replica dies":
            worker.resume()
        eventually(lambda: not is_alive(replica) and not is_alive(worker))
    eventually(lambda: server.metric("resumed_streams_total") > before)


def test_a_request_that_crashes_replicas_fails_alone(server, expected):
    with traffic(server.client, expected), pytest.raises(openai.InternalServerError) as failure:
        ask(server.client, {"prompt": [5], "seed": 666, "stream": False})
    assert failure.value.code == "crashes_replicas"


def test_the_controllers_death_loses_nothing(cluster, server, expected):
    replicas = {replica["id"] for replica in server.replicas()}
    with traffic(server.client, expected):
        busiest(server)
        old = cluster.controller()
        old.kill()
        eventually(lambda: cluster.controller() not in (None, old), 60)
        cluster.wait_until_running()
    assert {replica["id"] for replica in server.replicas()} == replicas


def test_a_gateways_death_breaks_only_its_own_streams_and_frees_their_blocks(cluster, server):
    def open_stream(max_tokens):
        body = {"prompt": [5], "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
        body |= {"logit_bias": {NAN_TOKEN: -100}, "n": 4}
        request = server.http.build_request("POST", "/v1/completions", json=body)
        reply = server.http.send(request, stream=True)
        return reply, reply.headers["x-warmroute-gateway"]

    broken, victim = open_stream(60_000)  # many minutes' work, unless it is cancelled
    (pid,) = (g["pid"] for g in cluster.actors("Gateway") if g["replica_id"] == victim)
    counted = server.metric("prompt_tokens_total")
    while (other := open_stream(2000))[1] == victim:
        other[0].close()
    psutil.Process(pid).kill()
    with pytest.raises(httpx.RemoteProtocolError):
        broken.read()
    assert other[0].read().endswith(b"data: [DONE]\n\n")
    eventually(lambda: len(cluster.actors("Gateway")) == 2, 120)
    server.wait_until_idle()
    assert server.metric("prompt_tokens_total") >= counted  # its counts outlive it


@pytest.mark.long
def test_a_settings_update_loses_nothing(cluster, server, settings, expected):
    def members():
        return {r["replica_id"] for name in ("Engine", "Gateway") for r in cluster.actors(name)}

    def all_are_new():
        for replica in cluster.actors("Engine"):
            with suppress(psutil.NoSuchProcess):
                for worker in workers_of(replica):
                    worker.nice(19)  # answers stay under way, and start-ups get the cores
        return len(members() - old) == 4 and not members() & old

    old = members()
    with traffic(server.client, expected):
        # Another block size changes every hash.
        cluster.deploy(
            **settings | FLEET | {"min_gateways": 2, "block_size": 32, "kv_cache_tokens": 32 * 999}
        )
        eventually(all_are_new, 240)
    eventually(lambda: [r["blocks"]["total"] for r in server.replicas()] == [999] * 2)
