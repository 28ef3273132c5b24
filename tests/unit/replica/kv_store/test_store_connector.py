"""Engines that share a folder, and what each of its faults costs them."""

import asyncio
import resource
import socket
import struct
import threading
import time
from dataclasses import replace

import pytest
import xxhash

from replica.kv_store import pacing, store_connector, threads
from replica.kv_store.admin import clear_store, summarize_store
from replica.kv_store.backends import Folder
from replica.protocol.block_hashes import hash_blocks, root_hash, summary_key
from replica.worker.model_runner import ModelRunner
from tests.support.engines import FakeWorker, prompt_of, spec_of
from tests.support.kv_store import (
    answer,
    aws_variables,
    fault_lines,
    objects_in,
    replica,
    reused,
    reused_by_new_replica,
    until,
    use_only,
    with_store,
)

PROMPT = prompt_of(650)  # 40 blocks: two whole runs, and a partial one


@pytest.fixture(scope="module")
def plain_spec(tiny_model):
    return spec_of(tiny_model)


@pytest.fixture
def spec(plain_spec, tmp_path, monkeypatch):
    monkeypatch.setattr(store_connector, "_LOOKUP_GRACE_S", 30)  # for a busy machine
    return with_store(plain_spec, tmp_path)


def hashes_of(spec, prompt):
    return hash_blocks(root_hash(spec.fingerprint, ""), prompt, 16)


@pytest.mark.parametrize("warm_up", [False, True])
def test_a_real_model_gives_the_same_bits_after_a_restart(spec, warm_up):
    async def main():
        async with replica(spec, ModelRunner(spec)) as old:
            expected = await answer(old, PROMPT, seed=1, logprobs=2)
            await old.save_to_store(30)
        async with replica(spec, ModelRunner(spec)) as new:
            await new.warm_up_from_store(30 * warm_up)
            assert len(new.core.block_pool.tree) == 40 * warm_up
            outputs = await answer(new, PROMPT, seed=1, logprobs=2)
        assert (expected[0].cached_tokens, outputs[0].cached_tokens) == (0, 640)
        assert [e for o in outputs for e in o.logprobs] == [e for o in expected for e in o.logprobs]

    asyncio.run(main())


def test_a_replica_finds_what_another_has_just_written_and_writes_none_of_it(spec, tmp_path):
    async def main():
        async with replica(spec) as a, replica(spec) as b, replica(spec) as c:
            for engine in a, b, c:
                await engine.warm_up_from_store(30)  # each has listed the empty store
            await reused(a, PROMPT, session=b"s")
            written = [(file, file.stat().st_mtime_ns) for file in objects_in(tmp_path)]
            longer = PROMPT + prompt_of(300, 1)
            assert await b.peer_connector.in_store(hashes_of(spec, longer)) == 40
            assert await b.peer_connector.in_store(hashes_of(spec, PROMPT[:600])) == 32
            await reused(b, PROMPT[:100])  # so the read starts inside a run
            assert await asyncio.gather(reused(b, longer), reused(b, PROMPT)) == [640, 640]
            assert b.core.stats().store.read_blocks == 34
            await reused(c, PROMPT, session=b"s", prompt_logprobs=0)  # which is never read
            assert [e.core.stats().store.written_blocks for e in (a, c)] == [40, 0]
            assert all(file.stat().st_mtime_ns == written_at for file, written_at in written)

    asyncio.run(main())


def test_a_burst_of_lookups_waits_for_threads(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_MAX_CALLS", 2)
    spec = with_store(spec, tmp_path / "a b%20#?é")
    prompts = [prompt_of(100, seed) for seed in range(8)]

    async def main():
        for expected in 0, 96:
            async with replica(spec) as engine:
                hits = await asyncio.gather(*(reused(engine, p, session=b"s") for p in prompts))
                assert hits == [expected] * 8

    asyncio.run(main())


def test_replicas_that_race_to_write_make_one_object(spec):
    async def main():
        async with replica(spec) as a, replica(spec) as b:
            await asyncio.gather(*(reused(engine, PROMPT, session=b"s") for engine in (a, b)))
            assert sum(engine.core.stats().store.written_blocks for engine in (a, b)) == 40

    asyncio.run(main())


def test_a_read_takes_only_the_room_that_there_is(spec):
    small = replace(spec, settings=replace(spec.settings, kv_cache_tokens=656))
    asyncio.run(reused_by_new_replica(spec, PROMPT, session=b"s"))
    assert asyncio.run(reused_by_new_replica(small, PROMPT)) == 512


def test_a_read_keeps_pace_with_a_worker_whose_copies_outlast_their_steps(spec, monkeypatch):
    """As a GPU's do. An idle engine runs no further step, so it never hears that they ended."""
    monkeypatch.setattr(store_connector, "_MAX_UNSENT_BYTES", 0)
    prompt, sent = prompt_of(1000), []

    async def main():
        await reused_by_new_replica(spec, prompt, session=b"s")
        async with replica(spec, FakeWorker(spec)) as engine:
            receive = engine._worker.receive

            async def slowly():
                result = await receive()
                await asyncio.sleep(0.02)
                return result._replace(unfinished_transfers=1)

            engine._worker.receive = slowly
            send = engine._worker.send
            engine._worker.send = lambda step: (sent.append(len(step.transfers)), send(step))
            await engine.warm_up_from_store(5)
            assert len(engine.core.block_pool.tree) == 62
            await until(lambda: sum(sent) == 4)
        assert sent == [1, 1, 1, 1]

    asyncio.run(main())


def test_no_other_model_arithmetic_or_salt_matches(spec, tmp_path):
    async def main():
        await reused_by_new_replica(spec, PROMPT, session=b"s")
        assert await reused_by_new_replica(spec, PROMPT, cache_salt="other") == 0
        assert await reused_by_new_replica(replace(spec, fingerprint="other"), PROMPT) == 0
        async with replica(spec, arithmetic="other") as engine:
            await engine.warm_up_from_store(30)
            assert await reused(engine, PROMPT, session=b"s") == 0
        # Even if one's files are put in the other's folder.
        first, second = (file for file in objects_in(tmp_path) if file.name.startswith("0-"))
        contents = first.read_bytes(), second.read_bytes()
        first.write_bytes(contents[1])
        second.write_bytes(contents[0])
        assert await reused_by_new_replica(spec, PROMPT) == 0

    asyncio.run(main())


def flip_a_bit(data, _):
    return data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]


def of_version_2(data, _):
    body = data[:8] + struct.pack("<I", 2) + data[12:-16]
    return body + xxhash.xxh3_128_digest(body)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (flip_a_bit, "checksum"),
        (lambda data, _: data[:-1], "size"),
        (lambda data, _: b"", "size"),
        (lambda data, _: data + b"more", "size"),
        (of_version_2, "version"),
        (lambda _, another: another, "name"),
    ],
)
def test_damage_costs_a_miss_and_a_line_and_is_mended(spec, tmp_path, caplog, damage, reason):
    asyncio.run(reused_by_new_replica(spec, PROMPT, session=b"s"))
    first, second, _ = objects_in(tmp_path)
    second.write_bytes(damage(sound := second.read_bytes(), first.read_bytes()))
    assert asyncio.run(reused_by_new_replica(spec, PROMPT)) == 256
    (line,) = fault_lines(caplog)
    assert f'event=damaged count=1 reason="wrong {reason}' in line
    assert second.read_bytes() == sound


def test_a_full_disk_stops_writes_for_a_while_but_not_reads(spec, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(pacing, "_MIN_BACKOFF_S", 0.05)

    async def main():
        await reused_by_new_replica(spec, PROMPT, session=b"s")
        async with replica(spec) as engine:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                assert await reused(engine, prompt_of(650, 1), session=b"t") == 0
                assert await reused(engine, PROMPT) == 640
                await engine.save_to_store(600)  # which does not wait for room
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert summarize_store(str(tmp_path))[1:] == (0, 0, 0)
            assert len(objects_in(tmp_path)) == 3
            await until(lambda: len(objects_in(tmp_path)) == 6)

    asyncio.run(main())
    (line,) = fault_lines(caplog)
    assert "event=write_failed" in line


@pytest.mark.parametrize("server", ["absent", "silent"])
def test_a_bucket_that_does_not_answer_costs_a_miss(spec, monkeypatch, caplog, server):
    async def main():
        async with replica(with_store(spec, "s3://cache")) as engine:
            await engine.warm_up_from_store(0.05)
            assert await reused(engine, PROMPT) == 0
            assert engine.core.stats().store.read_s_per_token == float("inf")
            assert await engine.peer_connector.in_store(hashes_of(spec, PROMPT)) == 0
            await engine.save_to_store(0.05)

    monkeypatch.setattr(store_connector, "_LOOKUP_GRACE_S", 0.05)
    monkeypatch.setattr(pacing, "_MIN_BACKOFF_S", 60)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if server == "silent":
            listener.listen(128)
        use_only(monkeypatch, aws_variables(listener.getsockname()[1]))
        asyncio.run(main())
    assert sum("event=read_failed" in line for line in fault_lines(caplog)) == 1


def test_clearing_the_folder_under_a_replica_is_a_miss(spec, tmp_path, caplog):
    async def main():
        await reused_by_new_replica(spec, PROMPT, session=b"s")
        async with replica(spec) as engine:
            await until(lambda: engine.core.stats().store.summary)
            keys = sorted(summary_key(hashes_of(spec, PROMPT)[end - 1]) for end in (16, 32, 40))
            assert engine.core.stats().store.summary == struct.pack("<3Q", *keys)
            clear_store(str(tmp_path))
            assert await reused(engine, PROMPT, session=b"s") == 0
        assert await reused_by_new_replica(spec, PROMPT) == 640

    asyncio.run(main())
    assert not fault_lines(caplog)


@pytest.mark.parametrize("one_server", [True, False])  # or else two, of different models
def test_two_replicas_keep_to_the_limit_and_lose_the_oldest(spec, tmp_path, one_server):
    limit = 30_000  # a run takes 2,384 bytes
    spec = with_store(spec, tmp_path, kv_store_gb=limit / 1e9, max_replicas=1 + one_server)
    other = spec if one_server else replace(spec, fingerprint="other")
    prompts = [prompt_of(520, seed) for seed in range(12)]

    async def main():
        async with replica(spec) as a, replica(other) as b:
            for first, second in zip(prompts[::2], prompts[1::2], strict=True):
                await asyncio.gather(
                    reused(a, first, session=b"a"), reused(b, second, session=b"b")
                )
                assert sum(file.stat().st_size for file in objects_in(tmp_path)) <= limit
            found = [await a.peer_connector.in_store(hashes_of(spec, p)) for p in prompts[::2]]
        assert found[:2] + found[-2:] == [0, 0, 32, 32]

    asyncio.run(main())


def test_a_warm_up_takes_the_latest_prefixes_that_fit_in_half_of_the_cache(spec):
    prompts = [PROMPT[:300] + prompt_of(350, seed) for seed in range(1, 5)]

    async def main():
        for prompt in prompts:
            await reused_by_new_replica(spec, prompt, session=b"s")
            await asyncio.sleep(0.02)  # a file's time is only as fine as the kernel's tick
        async with replica(
            replace(spec, settings=replace(spec.settings, kv_cache_tokens=2400))
        ) as new:
            await new.warm_up_from_store(30)
            assert cached_of(new, prompts) == [18, 18, 40, 40]

    asyncio.run(main())


def cached_of(engine, prompts):
    return [engine.core.block_pool.match(hashes_of(engine._spec, prompt)) for prompt in prompts]


@pytest.mark.parametrize(
    ("store_bytes", "cache_tokens"),
    [(1e9, 1100), (14_500, 4096)],  # the next cache is small, or else the store
)
def test_a_stop_favours_sessions_and_then_the_latest_prompts(
    spec, monkeypatch, store_bytes, cache_tokens
):
    def put_slowly(*arguments, put=Folder.put, **keywords):
        time.sleep(0.012)  # a file's time is only as fine as the kernel's tick
        return put(*arguments, **keywords)

    monkeypatch.setattr(Folder, "put", put_slowly)
    monkeypatch.setattr(store_connector, "_WRITERS", 1)
    spec = with_store(spec, spec.settings.kv_store, kv_store_gb=store_bytes / 1e9)
    prompts = [prompt_of(260, seed) for seed in range(8)]  # a run each

    async def main():
        async with replica(spec) as old:
            for prompt in prompts:
                await reused(old, prompt, session=b"s" * (prompt is prompts[0]))
            for _ in range(2):  # as a replica does: when it is drained, and at its end
                await old.save_to_store(30)
        settings = replace(spec.settings, kv_cache_tokens=cache_tokens)
        async with replica(replace(spec, settings=settings)) as new:
            await new.warm_up_from_store(30)
            cached = cached_of(new, prompts)
        assert (cached[0], cached[1:4], cached[-1]) == (16, [0] * 3, 16)

    asyncio.run(main())


def test_a_call_that_outlasts_its_event_loop_ends_quietly(caplog):
    released, callers = threading.Event(), []

    def hang():
        callers.append(threading.current_thread())
        released.wait(30)

    async def main():
        calling = asyncio.create_task(threads.Threads().run(hang))
        await until(lambda: callers)
        calling.cancel()

    asyncio.run(main())
    released.set()
    callers[0].join()
    assert not caplog.records
