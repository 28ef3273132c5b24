"""Engines on a KV store, and a real S3 server."""

import asyncio
import os
import secrets
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import httpx

from replica.async_engine import AsyncEngine
from replica.input_processor import make_request
from replica.protocol import steps
from tests.support.engines import FakeWorker, continuation
from tests.support.serving.servers import eventually, free_port

_names = count()


class LocalWorker:
    """A worker in this process, which says that it is slow enough for a read to pay."""

    pid = 0

    def __init__(self, worker, **info):
        self._worker, self._steps = worker, asyncio.Queue()
        self.info = worker.info._replace(prefill_s_per_token=0.01, **info)
        self.send, self.close = self._steps.put_nowait, lambda: None

    async def receive(self):
        await asyncio.sleep(0)
        return self._worker.execute(steps.decode_step(steps.encode(await self._steps.get())))


def with_store(spec, location, **settings):
    return replace(spec, settings=replace(spec.settings, kv_store=str(location), **settings))


@asynccontextmanager
async def replica(spec, worker=None, **info):
    """By default on a FakeWorker, which fails if a sequence reads KV that is not its own."""
    engine = AsyncEngine("a", spec, LocalWorker(worker or FakeWorker(spec), **info))
    engine.core.step_cost.observe = lambda *_: None
    try:
        yield engine
        engine.core.check()
        assert not engine.core.kv_cache_manager.pending_blocks
        assert not engine.running.done()
    finally:
        await engine.close()


async def answer(engine, prompt, session=b"", **options):
    """Return the outputs, once the writes that follow them have ended."""
    options = {"ignore_eos": True, "max_tokens": 3} | options
    request = replace(
        make_request(engine._spec, str(next(_names)), prompt, options), session=session
    )
    outputs = [output async for update in engine.generate(request) for output in update.outputs]
    await until(lambda: not engine.core.store_planner.is_writing)
    return outputs


async def reused(engine, prompt, **options):
    """Check a FakeWorker's answer, and return how many of the prompt's tokens it reused."""
    outputs = await answer(engine, prompt, **options)
    assert [token for output in outputs for token in output.tokens] == continuation(prompt, 3)
    return outputs[0].cached_tokens


async def reused_by_new_replica(spec, prompt, **options):
    async with replica(spec) as engine:
        return await reused(engine, prompt, **options)


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.002)


def objects_in(folder):
    """The shallowest first."""
    return sorted(Path(folder).rglob("*.kv"), key=lambda p: [*map(int, p.name.split("-")[:2])])


def fault_lines(caplog):
    return [
        r.message for r in caplog.records if r.message.startswith("kv_store") and r.levelno > 20
    ]


def aws_variables(port, secret="not-the-secret"):
    """With keys and an endpoint, a client asks no other address."""
    return {
        "AWS_ACCESS_KEY_ID": "warmroute",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }


def use_only(monkeypatch, variables):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@contextmanager
def minio(program, folder):
    """Give its process, and the variables that reach it. It has a bucket called `cache`."""
    port, secret = free_port(), secrets.token_hex(16)
    (folder / "data" / "cache").mkdir(parents=True)
    env = {"HOME": str(folder), "MINIO_ROOT_USER": "warmroute", "MINIO_ROOT_PASSWORD": secret}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(httpx.HTTPError):
            url = f"http://127.0.0.1:{port}/minio/health/cluster"
            return httpx.get(url, trust_env=False).is_success

    try:
        eventually(ready, 60)
        yield process, aws_variables(port, secret)
    finally:
        process.kill()
        process.wait()
