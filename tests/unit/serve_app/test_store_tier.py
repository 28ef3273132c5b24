"""What the gateway says of the KV store: miss reasons, /fleet, `warmroute status` and /metrics."""

import math
import subprocess
from types import SimpleNamespace

import pytest

from replica.protocol.store_stats import StoreStats
from replica.settings import Settings
from serve_app.cli.status import table
from serve_app.observability.misses.history import HistoryMatch
from serve_app.observability.misses.origins import RawOrigin
from serve_app.observability.misses.reasons import CacheLookup, classify_miss
from serve_app.observability.store import describe_store, describe_store_use
from tests.support.engines import prompt_of
from tests.support.serving.browser import live_page, poll_until
from tests.support.serving.servers import eventually, standalone


@pytest.mark.parametrize(
    ("cached", "elsewhere", "stored", "seen", "reason"),
    [
        (1600, 0, 1600, 0, "hit"),  # after a restart
        (1600, 0, 0, 0, "hit"),  # and before the store has been listed
        (0, 0, 1600, 0, "store_not_read"),
        (0, 0, 1536, 1600, "store_not_read"),  # a summary rounds down
        (800, 0, 1600, 1600, "store_not_read"),  # a read that ended at its deadline
        (1552, 0, 1600, 1600, "hit"),
        (0, 0, 32, 0, "new"),  # only the chat template
        (0, 0, 400, 1600, "evicted"),
        (400, 0, 400, 1600, "evicted"),
        (0, 1600, 1600, 1600, "routed_for_load"),
        (0, 400, 1600, 1600, "store_not_read"),
    ],
)
def test_the_store_is_blamed_only_for_what_it_had(cached, elsewhere, stored, seen, reason):
    lookup = CacheLookup([5] * 1610, RawOrigin(None, None, False), 16, cached, elsewhere, stored)
    assert classify_miss(lookup, HistoryMatch(seen // 16)) == {"reason": reason}


@pytest.mark.parametrize(
    ("cached", "no_snapshot", "elsewhere", "seen", "reason"),
    [
        (0, 1600, 0, 1600, "no_snapshot"),
        (400, 1200, 0, 0, "no_snapshot"),  # the history has forgotten it
        (1584, 16, 0, 1600, "hit"),
        (0, 400, 0, 1600, "evicted"),
        (0, 1600, 1600, 1600, "routed_for_load"),
    ],
)
def test_a_snapshot_is_blamed_only_for_cached_blocks(cached, no_snapshot, elsewhere, seen, reason):
    origin = RawOrigin(None, None, False)
    lookup = CacheLookup([5] * 1610, origin, 16, cached, elsewhere, no_snapshot=no_snapshot)
    assert classify_miss(lookup, HistoryMatch(seen // 16)) == {"reason": reason}


def test_replicas_share_one_store_and_each_has_its_own_trouble(tmp_path):
    settings = Settings(model="m", kv_store=str(tmp_path), kv_store_gb=2)
    well = StoreStats(b"", 0.001, 0.0, read_blocks=1, size_bytes=700)
    failing = StoreStats(b"", math.inf, 0.0, read_blocks=1, size_bytes=500)
    replicas = {"a": SimpleNamespace(store=well), "b": SimpleNamespace(store=failing)}
    assert describe_store(settings, replicas) == {"size_bytes": 700, "max_bytes": 2e9}
    assert describe_store(settings, {})["size_bytes"] is None
    uses = [describe_store_use(store) for store in (well, failing)]
    assert [(u["failing"], u["read_tokens_per_s"]) for u in uses] == [(False, 1000), (True, None)]


@pytest.mark.slow
def test_a_prefix_is_followed_into_the_store_and_back_until_the_store_breaks(
    tiny_model, tmp_path, tool
):
    folder, body = tmp_path / "a-private-name", {"prompt": prompt_of(916), "max_tokens": 1}
    # Its 57 blocks end neither a whole run nor at a depth that summaries list.
    flags = f"--kv-store={folder}", "--kv-cache-tokens=1024", "--cpu-threads=1"
    with standalone(tiny_model, *flags, "--eviction-policy=lru") as server:

        def complete(**fields):
            reply = server.http.post("/v1/completions", json=body | fields).json()
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["cache"][
                "reason"
            ]

        def explain():
            found = server.http.post("/v1/cache/explain", json=body).json()
            return *(found[n] for n in ("cached_tokens", "tier", "store_tokens")), found["cache"]

        assert explain() == (0, None, 0, {"reason": "new"})
        assert [complete(), complete()] == [(0, "new"), (912, "hit")]
        eventually(lambda: server.metric("store_written_blocks_total") == 912 / 16)
        assert server.metric("store_bytes") == sum(f.stat().st_size for f in folder.rglob("*.kv"))
        assert explain() == (912, "device", 912, {"reason": "hit"})

        complete(prompt=prompt_of(1020, 1))  # which evicts all of it
        assert explain() == (912, "store", 912, {"reason": "hit"})
        assert complete() == (912, "hit")
        eventually(lambda: server.metric("brought_blocks_total", source="store") == 912 / 16)
        metrics = server.http.get("/metrics").content
        subprocess.run([tool("promtool"), "check", "metrics"], input=metrics, check=True)

        complete(prompt=prompt_of(1020, 2))
        eventually(lambda: explain()[1] == "store")
        folder.rename(tmp_path / "gone")
        folder.touch()
        assert complete() == (0, "store_not_read")
        eventually(lambda: server.metric("store_errors_total"))
        fleet = server.http.get("/fleet").json()
        assert table(fleet).splitlines()[-1].split()[1:3] == ["57", "57"]

        with live_page(tool("chromium"), server.url) as page:
            assert page.inner_text("#store-size").endswith("of 100\xa0GB")
            assert "Store: 912 tokens read, 912 written" in page.inner_text("#replicas")
            assert "the store" in page.inner_text("#prefixes")

            def shows_failing():
                complete(prompt=prompt_of(1020, 2))
                complete()  # which tries the store again, once the pause after a failure is over
                return page.locator("#replicas .failing").count()

            poll_until(page, shows_failing)
        shown = (server.http.get(path).text for path in ("/fleet", "/metrics", "/dashboard/data"))
        assert folder.name not in "".join(shown)
