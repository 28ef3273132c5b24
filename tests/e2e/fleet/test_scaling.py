"""From no replica to two and back, under Serve's controller."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.serving.servers import eventually
from tests.support.serving.traffic import CASES, ask, traffic

pytestmark = pytest.mark.slow


def test_it_grows_from_zero_and_shrinks_back_and_loses_nothing(cluster, server, settings, tmp_path):
    # Few slots, so that the tiny model can be overloaded.
    sizes = {"min_replicas": 0, "max_replicas": 2, "max_gateways": 1, "max_num_seqs": 8}
    cluster.deploy(**settings | sizes | {"scale_down_delay_s": 3, "kv_store": str(tmp_path)})
    eventually(lambda: cluster.application()["status"] == "RUNNING", 240)
    server.wait_for_replicas(0)
    eventually(lambda: server.http.get("/fleet").json()["min_replicas"] == 0, 120)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask, server.client, CASES[0])
        while not first.done():
            assert server.http.get("/health").status_code == 200
            wait([first], 0.2)
    expected = [ask(server.client, case) for case in CASES]
    assert first.result() == expected[0]
    assert len(server.replicas()) == 1

    with traffic(server.client, expected):
        server.wait_for_replicas(2)
        eventually(lambda: all(replica["running"] for replica in server.replicas()))

    def one_client_is_served_by_one_replica():
        assert ask(server.client, CASES[0]) == expected[0]
        return len(server.replicas()) == 1

    eventually(one_client_is_served_by_one_replica, 120)
    ask(server.client, CASES[0] | {"prompt": [5] * 150}, max_tokens=1)
    server.wait_for_replicas(0)
    assert server.metric("resumed_streams_total") == 0  # the replicas drained
    eventually(lambda: [*tmp_path.rglob("0-9-*.kv")])  # and the last saved what it had seen once
