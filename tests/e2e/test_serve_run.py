"""The shipped serve.yaml under a real `serve run`: routing, and what passes through Serve."""

import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import REAL_MODEL
from tests.support.serving.servers import serve_run

# These also depend on Serve's proxy, handle or router, so they run here as well.
from tests.unit.serve_app.guarded.test_released import (
    test_released_routes_fields_headers_and_metrics,
)
from tests.unit.serve_app.real_model.conftest import chat, complete
from tests.unit.serve_app.real_model.test_answers import (
    test_a_client_that_leaves_frees_its_blocks,
    test_choices_stop_on_their_own,
    test_several_prompts_with_several_choices,
)
from tests.unit.serve_app.real_model.test_reuse import (
    cached,
    conversation,
    test_24_requests_at_once_are_all_counted,
    test_salts_keep_caches_apart,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_run(tmp_path_factory.mktemp("serve"), device="cpu", max_replicas=2) as server:
        server.wait_for_replicas(2)
        yield server


def test_six_tenants_each_stay_on_one_of_two_replicas(server):
    def ask(tenant, turn):
        response = server.client.chat.completions.with_raw_response.create(
            model=REAL_MODEL,
            messages=conversation(f"tenant {tenant}", f"{turn}: what can you do?", words=400),
            max_tokens=8,
            stream=True,
            stream_options={"include_usage": True},
        )
        homes[tenant].add(response.headers["x-warmroute-replica"])
        return list(response.parse())[-1]

    homes = defaultdict(set)
    for tenant in range(6):
        ask(tenant, 0)
    later = [(tenant, turn) for tenant in range(6) for turn in range(1, 5)]
    random.Random(0).shuffle(later)
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda pair: ask(*pair), later))

    assert [len(names) for names in homes.values()] == [1] * 6
    assert Counter(n for (n,) in homes.values()).keys() == {r["id"] for r in server.replicas()}
    reuse = sum(map(cached, replies)) / sum(reply.usage.prompt_tokens for reply in replies)
    print(f"reused {reuse:.1%}; tenants per replica {Counter(n for (n,) in homes.values())}")
    assert reuse > 0.88
