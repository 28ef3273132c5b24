"""The unit tests of guards and of the log that Serve's proxy or Ray's own logs could break."""

import sys

import psutil
import pytest

from tests.support.serving.servers import eventually, is_alive, warmroute_serve, worker_of
from tests.unit.serve_app.guarded.conftest import FLAGS, KEY
from tests.unit.serve_app.guarded.test_guards import (
    test_a_body_of_undeclared_length_is_cut_off_too,
    test_a_client_that_stops_reading_holds_no_blocks,
    test_a_limit_is_stated_in_its_refusal,
    test_a_request_that_no_replica_starts_in_time_is_a_503_that_says_why,
    test_batches_that_want_every_slot_leave_one_for_a_small_request,
    test_every_route_but_health_wants_the_key,
    test_neither_the_key_nor_a_prompt_is_logged,
    test_overload_is_a_429_and_those_that_queued_are_answered,
)
from tests.unit.serve_app.guarded.test_misses import (
    test_new_then_hit_for_another_question_and_the_next_turn,
)
from tests.unit.serve_app.guarded.test_observability import (
    test_a_clients_own_id_stays_text_in_the_log,
    test_each_request_is_one_log_line_with_the_id_of_its_reply,
    test_metrics_count_what_the_replies_say,
)
from tests.unit.serve_app.guarded.test_ordinary_clients import (
    test_an_offer_of_http2_is_ignored,
    test_every_choice_of_a_large_reply_echoes_the_whole_prompt,
    test_only_an_allowed_origin_may_call_from_a_browser,
    test_stray_slashes_need_no_redirect,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny_model):
    with warmroute_serve(tiny_model, *FLAGS, key=KEY) as server:
        server.wait_until_ready()
        yield server
        assert (server.interrupt(), server.process.returncode) == ([], 0)  # Ctrl-C


def test_the_live_pages_figures_come_from_the_aggregator(server):
    reply = server.http.post("/v1/completions", json={"prompt": [5] * 900, "max_tokens": 100})
    assert reply.status_code == 200
    assert server.http.get("/dashboard/data").json()["moments"][-1]["prompt_tokens"] >= 900


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_worker_has_torch_and_no_process_idles(server):
    command = psutil.Process(server.process.pid)
    processes = [command, *filter(is_alive, server.processes())]

    def having(library):
        return [process for process in processes if library in str(process.memory_maps())]

    worker = worker_of(server.replicas()[0])
    assert having("libtorch") == [worker]
    assert worker.parent() == command, "it was loaded while Ray started"
    (gateway,) = having("/tokenizers/")  # as it would be by transformers
    assert ":Gateway" in gateway.cmdline()[0]
    titles = str([process.cmdline()[:3] for process in processes])
    assert not any(name in titles for name in ("monitor.py", "dashboard.py", "Dashboard", "IDLE"))


def test_a_preloaded_worker_ends_with_its_replica_and_the_next_has_its_own(server):
    (first,) = server.replicas()
    worker = worker_of(first)
    psutil.Process(first["pid"]).kill()
    eventually(lambda: not is_alive(worker))
    (second,) = eventually(lambda: [r for r in server.replicas() if r["id"] != first["id"]], 120)
    assert worker_of(second).ppid() == second["pid"]
    assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
