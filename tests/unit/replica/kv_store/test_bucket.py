"""Engines on a real S3 server."""

import asyncio
import signal

import obstore
import pytest
from obstore.store import S3Store

from replica.kv_store.admin import clear_store, summarize_store
from replica.kv_store.backends import StoreError, open_backend
from replica.kv_store.inventory import trim
from tests.support.engines import prompt_of, spec_of
from tests.support.kv_store import (
    fault_lines,
    minio,
    replica,
    reused,
    reused_by_new_replica,
    until,
    use_only,
)

pytestmark = pytest.mark.slow
PROMPT = prompt_of(650)


@pytest.fixture(scope="module")
def server(tool, tmp_path_factory):
    with minio(tool("minio"), tmp_path_factory.mktemp("minio")) as started:
        yield started


@pytest.fixture
def url(server, monkeypatch, tmp_path):
    use_only(monkeypatch, server[1])
    # These tests are of what a real server does, however long it takes on a busy machine.
    monkeypatch.setattr("replica.kv_store.store_connector._LOOKUP_GRACE_S", 1.5)
    return f"s3://cache/team/{tmp_path.name}"


@pytest.fixture
def bucket(url):
    return S3Store.from_url(url, client_options={"allow_http": True})


def paths(bucket):
    return [found["path"] for found in obstore.list(bucket).collect()]


def test_replicas_share_a_bucket_and_a_new_one_warms_from_it(tiny_model, url, caplog):
    spec = spec_of(tiny_model, kv_store=url)

    async def main():
        async with replica(spec) as a, replica(spec) as b, replica(spec) as c:
            await asyncio.gather(*(reused(engine, PROMPT, session=b"s") for engine in (a, b)))
            assert sum(engine.core.stats().store.written_blocks for engine in (a, b)) == 40
            assert await reused(c, PROMPT + prompt_of(100, 1)) == 640
            await c.save_to_store(30)
        async with replica(spec) as new:
            await new.warm_up_from_store(30)
            assert len(new.core.block_pool.tree) == 47

    asyncio.run(main())
    assert not fault_lines(caplog)


def test_a_put_never_replaces_and_only_its_own_objects_are_deleted(tiny_model, url, bucket):
    asyncio.run(reused_by_new_replica(spec_of(tiny_model, kv_store=url), PROMPT, session=b"s"))
    first, backend = paths(bucket)[0], open_backend(url)
    assert not backend.put(first, memoryview(b"again"))
    foreign = ["notes", first.rpartition("/")[0] + "/notes.kv"]
    for path in foreign:
        obstore.put(bucket, path, b"mine")
    summary = summarize_store(url)
    assert (summary.objects, summary.tokens, summary.foreign) == (3, 640, 1)
    trim(backend, summary.size_bytes - 1)
    assert summarize_store(url).tokens == 512
    assert clear_store(url).objects == 2
    assert sorted(paths(bucket)) == foreign


@pytest.mark.parametrize("damage", [lambda d: d[::-1], lambda d: b"", lambda d: d + d])
@pytest.mark.parametrize("warm_up_s", [0, 30])
def test_a_damaged_object_is_replaced(tiny_model, url, bucket, caplog, damage, warm_up_s):
    spec = spec_of(tiny_model, kv_store=url)
    asyncio.run(reused_by_new_replica(spec, PROMPT, session=b"s"))
    second = paths(bucket)[1]
    obstore.put(bucket, second, damage(bytes(obstore.get(bucket, second).bytes())))

    async def reused_after_start():
        async with replica(spec) as engine:
            await engine.warm_up_from_store(warm_up_s)
            return await reused(engine, PROMPT)

    assert [asyncio.run(reused_after_start()) for _ in range(2)] == [256, 640]
    (line,) = fault_lines(caplog)
    assert "event=damaged" in line


def test_reads_stop_while_the_server_is_frozen_and_then_go_on(tiny_model, url, server, caplog):
    spec, other = spec_of(tiny_model, kv_store=url), prompt_of(650, 1)

    async def main():
        for prompt in PROMPT, other:
            await reused_by_new_replica(spec, prompt, session=b"s")
        async with replica(spec) as engine:
            server[0].send_signal(signal.SIGSTOP)
            try:
                assert await reused(engine, PROMPT) == 0
            finally:
                server[0].send_signal(signal.SIGCONT)
            await until(lambda: not engine.core.store_planner.reads_are_failing)
            assert await reused(engine, other) == 640

    asyncio.run(main())
    (line,) = fault_lines(caplog)
    assert "past its deadline" in line


def test_a_refusal_is_named_and_quotes_no_secret(url, monkeypatch):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        summarize_store("s3://absent")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(StoreError, match="SignatureDoesNotMatch") as refusal:
        summarize_store(url)
    assert not any(word in str(refusal.value) for word in ("hunter2", "127.0.0.1", "<", "\n"))
